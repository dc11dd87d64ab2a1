"""What a release stored stays usable. `database.py` says what each file in `databases/` holds."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import dataclass, field
from importlib.metadata import version

import pytest
from sqlalchemy import create_engine, inspect, select

from agentpool import AgentPool, Unavailable
from agentpool.nodes.fingerprints import fingerprint
from agentpool.store import migrations, schema
from tests.compatibility.customers import SCHEDULED_AGENT, serving_shop
from tests.compatibility.database import FOLDER, STORED_AGENT, manifest_in
from tests.rest_api.client import Api
from tests.support.daemon import wait_until
from tests.support.postgres import query
from tests.support.shop import ledger

NEWER = "UPDATE agentpool_version SET version_num = '9999'"

RELEASES = sorted(path.name for path in FOLDER.glob("*.db"))


@pytest.fixture(params=RELEASES)
def stored(request, tmp_path):
    return shutil.copy(FOLDER / request.param, tmp_path / "pool.db")


def test_this_release_has_a_database():
    assert (FOLDER / f"{version('agentpool')}.db").exists(), "run: .venv/bin/python -m tests.compatibility.database"


def test_every_stored_value_can_be_read(stored):
    engine = create_engine(f"sqlite:///{stored}")
    with engine.begin() as connection:
        migrations.upgrade(connection)
        rows = {name: connection.execute(select(table)).all() for name, table in schema.metadata.tables.items()}
        indexes = {index["name"] for name in rows for index in inspect(connection).get_indexes(name)}
    engine.dispose()
    for name in ("sessions", "messages", "runs", "events", "journal", "interrupts", "stored_agents", "feedback"):
        assert rows[name], name
    assert indexes == {index.name for table in schema.metadata.tables.values() for index in table.indexes}


def assert_is_served_and_resumed(url, folder, start_daemon):
    """What every release's database holds."""
    with closing(Api(start_daemon(manifest_in(folder), "--protocol", "rest", "--db", url))) as api:
        used = [run["usage"] for run in api.get("/runs")["items"]]
        (reported,) = api.get("/usage", group_by="user", since="2026-01-01T00:00:00Z")["items"]
        for count in "requests", "input_tokens", "output_tokens":
            assert reported[count] == sum(usage[count] for usage in used) > 0

        (found,) = api.get("/sessions", q="kettle")["items"]
        assert found["alias"] == "waiting"

        messages = api.get("/sessions/finished/messages")["items"]
        asked, call, result, answer = (part for message in messages for part in message["parts"])
        assert (asked["text"], answer["text"]) == ("Where is order 7?", "order 7 has shipped")
        assert (call["name"], call["arguments"], result["type"]) == ("find_order", {"order_id": 7}, "tool_result")
        assert api.invoke("And order 8?", session_id="finished")["output"] == "order 8 has shipped"

        (feedback,) = api.get("/feedback")["items"]
        assert (feedback["rating"], feedback["comment"], feedback["correction"]) == (4, "Schön", "It left today.")
        assert api.get(f"/runs/{feedback['run_id']}")["output"] == "order 7 has shipped"

        assert api.get("/agents/greeter/definition")["agent"].items() >= STORED_AGENT.items()
        assert api.invoke("Hello", agent="greeter")["output"] == "You said: Hello"

        (approval,) = api.get("/approvals")["items"]
        run = api.post(f"/approvals/{approval['id']}/approve", for_session=True)
        (grant,) = api.get(f"/sessions/{run['session_id']}/grants")["items"]
        assert (grant["tool"], grant["approval_id"], approval["requested_by"]) == ("refund", approval["id"], "local")
        assert (run["status"], run["output"]) == ("completed", "Dear customer: refunded order 7")
        assert ledger(folder) == ["refund 7"]  # and not the first member's, which had been made
        assert api.invoke("Please refund 8", 202)["status"] == "waiting"


def test_a_daemon_serves_what_was_stored_and_resumes_the_approval(stored, tmp_path, start_daemon):
    assert_is_served_and_resumed(f"sqlite:///{stored}", tmp_path, start_daemon)


@pytest.mark.slow
@pytest.mark.parametrize("stored", [name for name in RELEASES if name != "0.1.0.db"], indirect=True)
def test_a_customer_goes_on_with_their_key(stored, tmp_path):
    with (
        serving_shop(tmp_path, stored) as admin,
        closing(Api(admin.daemon, admin.get("/sessions/key")["metadata"])) as ada,
    ):
        assert [memory["text"] for memory in ada.get("/memories")["items"]] == ["I drink green tea"]
        assert [account["server"] for account in ada.get("/connected-accounts")["items"]] == ["crm"]
        assert [grant["tool"] for grant in ada.get("/sessions/granted/grants")["items"]] == ["refund"]
        assert [each["replaced"] for each in ada.get("/sessions/edited/messages")["items"]] == [
            True,
            True,
            False,
            False,
        ]
        assert "30 days" in ada.get("/knowledge/handbook/search", q="returns")["items"][0]["text"]
        (file,) = ada.get("/runs", q="receipt")["items"][0]["files"]
        assert ada.http.get(f"{ada.daemon.url}/files/{file['id']}").content == b"tea,7"

        assert admin.get("/agents/weekly/triggers")["items"][0]["schedule"] == SCHEDULED_AGENT["schedule"]["cron"]
        assert {"key.created", "approval.approved"} <= {entry["action"] for entry in admin.get("/audit")["items"]}
        usage = admin.get("/usage", group_by="agent", since="2026-01-01T00:00:00Z")["items"]
        assert [item["agent"] for item in usage if item["cost"]] == ["billing"]

        assert ada.invoke("And the last one?", agent="concierge", session_id="handoff")["speaker"] == "billing"
        assert ada.invoke("Please refund 8", agent="concierge", session_id="granted")["output"] == "refunded order 8"

        (approval,) = admin.get("/approvals")["items"]
        assert (approval["requested_by"], approval["reason"]) == ("ada", "A large order.")
        admin.send("POST", f"/approvals/{approval['id']}/approve").raise_for_status()
        assert "Thank you" in wait_until(lambda: ada.get(f"/runs/{approval['run_id']}")["output"])  # it was steered
        assert ledger(tmp_path) == ["refund 8", "refund 70"]


def test_a_new_field_with_a_default_leaves_a_paused_runs_fingerprint_alone():
    @dataclass
    class Before:
        node: str

    @dataclass
    class After:
        node: str
        retries: int = 0
        tags: list = field(default_factory=list)

    assert fingerprint(Before("desk")) == fingerprint(After("desk"))
    assert len({fingerprint(step) for step in (After("desk"), After("clerk"), After("desk", 1))}) == 3


async def test_a_newer_file_is_refused_untouched(stored):
    with closing(sqlite3.connect(stored)) as connection, connection:
        connection.execute(NEWER)
    before = {path: path.read_bytes() for path in stored.parent.iterdir()}
    with pytest.raises(Unavailable, match=r"newer.*Upgrade agentpool"):
        await AgentPool(db=f"sqlite:///{stored}").__aenter__()
    assert {path: path.read_bytes() for path in stored.parent.iterdir()} == before


@pytest.mark.slow
async def test_a_newer_postgresql_database_is_refused_untouched(stored, postgres):
    from agentpool.store.location import database_at
    from agentpool.store.postgres.copying import copy_pool

    def contents():
        tables = query(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        return {name: query(url, f'SELECT xmin::text, t::text FROM "{name}" t ORDER BY 2') for (name,) in tables}

    url = postgres.new_database()
    async with database_at(f"sqlite:///{stored}", stored.parent):  # which migrates it
        pass
    copy_pool(stored, database_at(url, stored.parent))
    query(url, NEWER)
    before = contents()
    with pytest.raises(Unavailable, match=r"newer.*Upgrade agentpool"):
        await AgentPool(db=url).__aenter__()
    assert before["interrupts"]
    assert contents() == before
