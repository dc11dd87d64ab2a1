"""The audit log."""

import csv
import io
import sqlite3

import pytest
from sqlalchemy.exc import IntegrityError

from agentpool import Caller
from agentpool.store import audit
from agentpool_server.shared.csv_export import csv_rows
from tests.accounts.clients import REFUND, note_of, postgres_in_soak
from tests.support import shop as tools
from tests.support.daemon import async_wait_until


async def acts(shop, **filters):
    """Oldest first."""
    return [(e["action"], e["actor"], e["target"]) for e in await shop.boss.items("/audit", **filters)][::-1]


@postgres_in_soak
async def test_an_approval_and_its_answer_outlive_the_session(either_shop):
    shop = either_shop
    run = await shop.ann.invoke(REFUND, 202)
    approval, session = run["approvals"][0]["id"], run["session_id"]
    await shop.ann.post(f"/approvals/{approval}/approve", arguments={"order_id": 8}, note="The other order.")
    await shop.ann.delete(f"/sessions/{session}")
    assert await acts(shop, user="ann") == [
        ("approval.requested", "ann", approval),
        ("approval.approved", "ann", approval),
        ("session.deleted", "ann", session),
    ]
    [entry] = await shop.boss.items("/audit", action="approval.approved")
    shown = {"tool": "refund", "arguments": {"order_id": 8}, "requested_arguments": {"order_id": 7}}
    assert entry["details"].items() >= (shown | {"note": "The other order.", "session_id": session}).items()
    assert await shop.rival.items("/audit") == []
    await shop.ann.get("/audit", 403)


async def test_an_approvals_entries_name_the_keys_that_asked_and_answered(shop):
    made = await shop.new_key("carl")
    await shop.client(made["key"]).invoke(REFUND, 202, session_id="s")
    run = await shop.client(made["key"]).invoke(note_of("x"), 202, session_id="s")
    await shop.clerk.post(f"/approvals/{run['approvals'][0]['id']}/approve", 204)
    keys = [entry["key_id"] for entry in await shop.boss.items("/audit", action="approval")]
    assert keys == ["manifest:clerk", *[made["id"]] * 3]


async def test_every_way_that_an_approval_closes_is_recorded(shop):
    rejected, cancelled = [await shop.ann.invoke(note_of("x"), 202) for _ in range(2)]
    await shop.clerk.post(f"/approvals/{rejected['approvals'][0]['id']}/reject", 204, reason="No.")
    await shop.ann.post(f"/runs/{cancelled['run_id']}/cancel")
    closed = [act[:2] for act in await acts(shop, action="approval")][2:]
    assert closed == [("approval.rejected", "clerk"), ("approval.cancelled", None)]


@postgres_in_soak
async def test_an_act_whose_entry_cannot_be_written_does_not_happen(either_shop, store, config):
    shop = either_shop
    run = await shop.ann.invoke(REFUND, 202)
    store.refuse_inserts("audit")
    for act in (
        lambda: shop.ann.post(f"/approvals/{run['approvals'][0]['id']}/approve"),
        lambda: shop.ann.delete(f"/sessions/{run['session_id']}"),
        lambda: shop.boss.get(f"/sessions/{run['session_id']}/messages"),
        lambda: shop.new_key("carl"),
    ):
        with pytest.raises((IntegrityError, sqlite3.IntegrityError)):
            await act()
    store.allow_inserts()
    assert (await shop.ann.get(f"/runs/{run['run_id']}"))["status"] == "waiting"
    assert (tools.ledger(config.parent), await shop.boss.items("/keys")) == ([], [])


async def test_each_way_that_an_admin_reads_anothers_session_is_recorded_once(shop):
    own = await shop.boss.invoke("Mine")
    await shop.boss.get(f"/sessions/{own['session_id']}/messages")
    await shop.boss.get("/runs")
    assert await acts(shop) == []
    paths = ["", "/messages", "/summary"]
    for path in [*(f"/sessions/{{session_id}}{end}" for end in paths), "/runs/{run_id}", "/runs/{run_id}/timeline"]:
        run = await shop.ann.invoke("Private")
        await shop.ann.get(path.format(**run))
        for _ in range(2):
            await shop.boss.get(path.format(**run))
        assert await acts(shop, target=run["session_id"]) == [("session.read", "boss", run["session_id"])], path
    for path in ("/sessions", "/sessions?q=Private", "/runs", "/feedback", "/agents/desk/executions"):
        run = await shop.ann.invoke("Private")
        await shop.ann.post("/feedback", 201, run_id=run["run_id"], rating=1)
        await shop.boss.send("GET", path)
        assert await acts(shop, target=run["session_id"]) == [("session.listed", "boss", run["session_id"])], path
    run = await shop.ann.invoke("Private")
    await shop.boss.invoke("What did she say?", session_id=run["session_id"])
    assert await acts(shop, target=run["session_id"]) == [("session.read", "boss", run["session_id"])]


async def test_stored_agents_deletions_and_reloads_are_recorded(shop):
    await shop.ann.post("/agents", 201, name="mine")
    await shop.ann.send("PUT", "/agents/mine", json={"name": "mine", "system_prompt": "Be brief."})
    await shop.boss.delete("/agents/mine")
    run = await shop.ann.invoke("Hello")
    given = await shop.ann.post("/feedback", 201, run_id=run["run_id"], rating=1)
    await shop.ann.delete(f"/feedback/{given['id']}")
    await shop.ann.delete(f"/sessions/{run['session_id']}/messages")
    await shop.pool.reload()
    assert await acts(shop) == [
        ("agent.created", "ann", "mine"),
        ("agent.updated", "ann", "mine"),
        ("agent.deleted", "boss", "mine"),
        ("feedback.deleted", "ann", given["id"]),
        ("session.cleared", "ann", run["session_id"]),
        ("manifest.reloaded", None, "agents.yml"),
    ]


@postgres_in_soak
async def test_the_log_is_filtered_and_exported_whole(either_shop):
    shop = either_shop

    def fill(connection):
        for number in range(60):
            audit.record(connection, "key.created", Caller("=cmd()", "shop"), f"key_{number}", details={"a": 'é,"\n'})

    await shop.pool.get_context().storage.write(fill)
    [entry] = await shop.boss.items("/audit", target="key_7", actor="=cmd()", since="2001-01-01")
    assert len(await shop.boss.items("/audit", until=entry["at"])) <= 7
    for nothing in ({"action": "ke"}, {"action": "%"}, {"action": "\0"}, {"actor": "\0"}, {"until": "2001-01-01"}):
        assert await shop.boss.items("/audit", **nothing) == []
    assert "since" in (await shop.boss.get("/audit", 400, since="lately"))["detail"]
    for asked in ({"params": {"format": "csv"}}, {"headers": {"accept": "text/csv"}}):
        rows = list(csv.DictReader(io.StringIO((await shop.boss.send("GET", "/audit", **asked)).text)))
        assert [row["target"] for row in rows] == [f"key_{number}" for number in reversed(range(60))]
        assert (rows[0]["actor"], rows[0]["details"]) == ("'=cmd()", '{"a": "é,\\"\\n"}')
    await shop.ann.get("/audit", 403, format="csv")


def test_only_text_that_starts_like_a_formula_is_escaped():
    cells = dict(enumerate(["+1", "-1", "@a", " =1", "\ta", "a=1", -1, None]))
    assert next(csv.reader([csv_rows(list(cells), [cells])])) == ["'+1", "'-1", "'@a", "' =1", "'\ta", "a=1", "-1", ""]


@postgres_in_soak
async def test_the_log_has_a_retention_of_its_own(open_pool, store, config):
    config.write_text(config.read_text() + "storage: {audit_retention: 1d, retention: 1s}\n")
    async with store.open() as database:
        for target in ("old", "new"):
            await database.write(audit.record, "key.created", "boss", target)
    store.sql(f"UPDATE audit SET at = at - CASE target WHEN 'old' THEN {25 * 3600 * 10**6} ELSE {3600 * 10**6} END")
    await open_pool(db=store.url)
    await async_wait_until(lambda: store.sql("SELECT target FROM audit") == [("new",)])
