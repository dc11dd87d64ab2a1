"""Exporting and erasing a user's data."""

import json
import sqlite3
from base64 import b64encode
from contextlib import closing
from pathlib import Path

import pytest

from agentpool import AgentPool
from agentpool.store import schema, user_data
from tests.accounts.clients import Shop, note_of, postgres_in_soak
from tests.support.daemon import async_wait_until
from tests.support.postgres import Postgres, query
from tests.support.upstream import Call, Hold, Output, Say, script

MARK = "zqxjkvbw"
"""In all of Ann's text. The full-text index stores the start of a word once for all that share it, so it ends words."""
HOOK = "https://hooks.example.com/secret-path"


def is_deleted_with_its_session(table):
    parents = [key.column.table for key in table.foreign_keys if key.ondelete == "CASCADE" and not key.parent.nullable]
    return table is schema.sessions or any(is_deleted_with_its_session(each) for each in parents if each is not table)


def test_erasure_knows_every_table():
    known = {*(each.table for each in user_data.USER_TABLES), *user_data.WITHOUT_USER_TEXT}
    tables = schema.metadata.sorted_tables
    missing = [table.name for table in tables if table not in known and not is_deleted_with_its_session(table)]
    assert missing == [], "add them to USER_TABLES or WITHOUT_USER_TEXT in store/user_data.py"


async def leave_text_everywhere(shop):
    """Returns a run of Ann's that is still running."""
    ann = shop.ann
    await shop.bob.invoke("Bob's own words")
    await shop.rival.invoke("Another Ann's words")
    done = await ann.invoke(f"1{MARK} " * 3000, agent="panel", session_id=f"alias 2{MARK}")
    await ann.post("/feedback", 201, run_id=done["run_id"], comment=f"3{MARK}")
    await ann.post("/sessions", 201, title=f"4{MARK}", metadata={"a": f"5{MARK}"})
    await ann.post("/v1/responses", model="desk", input=f"6{MARK}", instructions=f"7{MARK}", metadata={"a": MARK})
    await ann.post("/agents", 201, name="mine", system_prompt=f"8{MARK}", output={f"e{MARK}": "text"})
    await ann.invoke(script(Output({f"e{MARK}": "Done."})), agent="mine")
    upload = {"media_type": "text/plain", "name": f"f{MARK}.txt", "data": b64encode(f"g{MARK}".encode()).decode()}
    await ann.invoke("Read this.", files=[upload])
    await ann.invoke(note_of(f"9{MARK}"), 202)
    await ann.invoke(script(Call("remember", text=f"d{MARK}"), Say("Noted.")), agent="vault")

    deleted = await ann.invoke(note_of(f"a{MARK}"), 202)
    await shop.clerk.post(f"/approvals/{deleted['approvals'][0]['id']}/reject", 204, reason=f"She said b{MARK}")
    await async_wait_until(lambda: has_ended(ann, deleted))
    copy = await shop.boss.post(f"/sessions/{deleted['session_id']}/fork", 201)
    await shop.boss.post(f"/sessions/{copy['id']}/fork", 201)
    await shop.boss.delete(f"/sessions/{copy['id']}")
    await ann.delete(f"/sessions/{deleted['session_id']}")
    return await ann.invoke(script(Hold(), Say(f"c{MARK}")), 202, wait=False)


async def has_ended(client, run):
    return (await client.get(f"/runs/{run['run_id']}"))["status"] == "completed"


def files_with_mark(folder, pattern="**/*"):
    return sorted(path.name for path in folder.glob(pattern) if path.is_file() and MARK.encode() in path.read_bytes())


@pytest.fixture
def quick_indexing(monkeypatch):
    monkeypatch.setattr("agentpool.store.search.SMALL_BATCH_EVERY", 1)


@pytest.mark.slow
async def test_erasure_leaves_none_of_the_users_text(quick_indexing, either_shop, store):
    shop = either_shop
    key = await shop.new_key("ann")
    running = await leave_text_everywhere(shop)
    await async_wait_until(lambda: store.sql(f"SELECT 1 FROM search_entries WHERE terms LIKE '%4{MARK}%'"))
    if store.path:
        assert files_with_mark(store.path.parent, f"{store.path.name}*")
    await shop.boss.delete("/users/ann")

    if store.path:
        assert files_with_mark(store.path.parent, f"{store.path.name}*") == []
    for table in schema.metadata.sorted_tables:
        assert MARK not in str(store.sql(f"SELECT * FROM {table.name}")), table.name
    await shop.client(key["key"]).get("/me", 401)
    await shop.ann.get(f"/runs/{running['run_id']}", 404)
    await async_wait_until(lambda: "mine" not in [node.name for node in shop.pool.get_context().stored])
    assert [session["user"] for session in await shop.boss.items("/sessions", q="own words")] == ["bob"]
    assert len(await shop.rival.items("/sessions")) == 1
    [rejection] = await shop.boss.items("/audit", action="approval.rejected")
    assert (rejection["actor"], rejection["user"], rejection["details"]["tool"]) == ("clerk", "ann", "file_note")
    assert store.sql("SELECT 1 FROM ledger WHERE workspace = 'shop' AND ledger.user = 'ann'")
    [erasure] = await shop.boss.items("/audit", action="user.erased")
    assert (erasure["actor"], erasure["target"]) == ("boss", "ann")


async def test_erasing_an_approver_removes_their_note_and_keeps_what_they_approved(shop):
    run = await shop.ann.invoke(note_of("Ann's"), 202)
    await shop.clerk.post(f"/approvals/{run['approvals'][0]['id']}/reject", 204, reason="The clerk's.")
    await shop.boss.delete("/users/clerk")
    [entry] = await shop.boss.items("/audit", action="approval.rejected")
    assert (entry["details"]["arguments"], "note" in entry["details"]) == ({"key": "Ann's"}, False)


async def test_only_an_admin_of_the_workspace_erases_a_user_that_it_knows(shop):
    await shop.bob.invoke("Hello")
    await shop.bob.delete("/users/bob", 403)
    await shop.rival.delete("/users/bob", 404)
    await shop.boss.delete("/users/bbo", 404)
    assert len(await shop.bob.items("/sessions")) == 1
    await shop.client("boss-key", "a/b@example.com").invoke("Hello")
    await shop.boss.delete("/users/end-user:boss:a%2Fb@example.com")
    assert [session["user"] for session in await shop.boss.items("/sessions")] == ["bob"]


async def test_erasure_also_removes_what_was_deleted_earlier(shop):
    """Some builds of SQLite overwrite deleted rows by default, and others leave them in free pages."""
    await shop.ann.post("/sessions", 201, metadata={"long": f"{MARK} " * 50_000})
    path = shop.pool.service.database_file
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.executescript("PRAGMA secure_delete = OFF; UPDATE sessions SET metadata = '{}'")
    await shop.boss.delete("/users/ann")
    assert files_with_mark(path.parent) == []


async def test_an_erasure_that_leaves_text_in_the_file_fails_and_can_be_repeated(shop, monkeypatch):
    monkeypatch.setattr(user_data, "READER_TIMEOUT", 0)
    await shop.ann.invoke(MARK)
    path = shop.pool.service.database_file
    with closing(sqlite3.connect(path, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM sessions").fetchall()
        assert "Erase again" in (await shop.boss.delete("/users/ann", 503)).text
    await shop.boss.delete("/users/ann")
    assert files_with_mark(path.parent) == []


@postgres_in_soak
async def test_a_user_exports_their_own_data_and_no_one_elses(either_shop, monkeypatch):
    shop = either_shop
    monkeypatch.setattr("agentpool.accounts.users.ROWS_PER_BATCH", 2)
    assert set(map(len, (await shop.ann.get("/users/ann/export")).values())) == {0}
    await leave_text_everywhere(shop)
    exported = await shop.ann.get("/users/ann/export")
    text = json.dumps(exported)
    assert [start for start in "12345689a" if start + MARK not in text] == []
    assert [word for word in ("Bob's", "Another Ann", '"native"', "digest") if word in text] == []
    assert {message["session_id"] for message in exported["messages"]} <= {each["id"] for each in exported["sessions"]}
    assert [memory["text"] for memory in exported["memories"]] == [f"d{MARK}"]
    await shop.bob.get("/users/ann/export", 404)
    assert (await shop.boss.get("/users/ann/export"))["feedback"] == exported["feedback"] != []
    assert [entry["actor"] for entry in await shop.boss.items("/audit", action="user.exported")] == ["boss"]


def test_an_export_has_no_webhook_of_a_stored_agent():
    [source] = [each for each in user_data.USER_TABLES if each.table is schema.stored_agents]
    row = {"definition": {"name": "mine", "alert": {"metric": "m", "webhook": HOOK}, "notify": None}}
    assert source.for_export(row)["definition"] == {**row["definition"], "alert": {"metric": "m", "webhook": None}}


@pytest.mark.soak
async def test_on_postgres_a_full_vacuum_removes_the_text_from_the_tables_files(config):

    with Postgres() as server:
        url = server.new_database()
        [(folder,)] = query(url, "SHOW data_directory")
        async with AgentPool(config, db=url) as pool:
            await leave_text_everywhere(shop := Shop(pool))
            await shop.boss.delete("/users/ann")
        query(url, "CHECKPOINT")
        assert files_with_mark(Path(folder, "base"))
        for statement in ("VACUUM FULL", "CHECKPOINT"):
            query(url, statement)
        assert files_with_mark(Path(folder, "base")) == []
        assert files_with_mark(Path(folder, "pg_wal"))
