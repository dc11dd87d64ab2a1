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
from tests.compatibility.database import FOLDER, STORED_AGENT, manifest_in
from tests.rest_api.client import Api
from tests.support.postgres import query
from tests.support.shop import ledger

NEWER = "UPDATE agentpool_version SET version_num = '9999'"


@pytest.fixture(params=sorted(path.name for path in FOLDER.glob("*.db")))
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


def test_a_daemon_serves_what_was_stored_and_resumes_the_approval(stored, tmp_path, start_daemon):
    daemon = start_daemon(manifest_in(tmp_path), "--protocol", "rest", "--db", f"sqlite:///{stored}")
    with closing(Api(daemon)) as api:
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
        assert ledger(tmp_path) == ["refund 7"]  # and not the first member's, which had been made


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
