import asyncio
import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest

from agentpool import AgentPool, MessageNode
from agentpool.errors import Conflict, InvalidRequest, NotFound, Unavailable
from agentpool.messages import now
from agentpool.requests import Caller
from agentpool.store import logs, sessions
from agentpool.store.sqlite import SqliteDatabase
from tests.support.runs import LOCAL, events_of, outcome_of, records_of, submit, text_in
from tests.support.upstream import Hold, Say, script


def sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


def layout(path):
    """Every table's columns, foreign keys and indexes."""
    found = {}
    for kind, name, text in sql(path, "SELECT type, name, sql FROM sqlite_master"):
        if kind == "table":
            found[name] = sql(path, f"PRAGMA table_info({name})"), sql(path, f"PRAGMA foreign_key_list({name})")
        else:
            found[name] = text
    return found


async def test_the_migrations_build_the_schema_that_a_new_database_gets(tmp_path):
    direct, migrated = tmp_path / "direct.db", tmp_path / "migrated.db"
    sql(migrated, "CREATE TABLE agentpool_version (version_num VARCHAR(32) NOT NULL, PRIMARY KEY (version_num))")
    async with SqliteDatabase(direct), SqliteDatabase(migrated):
        pass
    assert layout(migrated) == layout(direct)
    assert sql(migrated, "SELECT * FROM agentpool_version") == sql(direct, "SELECT * FROM agentpool_version")


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("CREATE TABLE agentpool_version AS SELECT '9999' AS version_num", "newer"),
        ("CREATE TABLE messages (text)", "another program"),
        (None, "not a database"),
    ],
)
async def test_a_database_that_is_not_ours_to_open_is_refused_untouched(tmp_path, statement, reason):
    path = tmp_path / "other.db"
    sql(path, statement) if statement else path.write_text("just some notes\n" * 20)
    before = path.read_bytes()
    with pytest.raises(Unavailable, match=reason):
        await SqliteDatabase(path).__aenter__()
    assert path.read_bytes() == before


async def test_one_failing_job_does_not_undo_those_committed_with_it(tmp_path):
    async with SqliteDatabase(tmp_path / "a.db") as database:
        jobs = [database.write(sessions.create, LOCAL, alias=str(number % 25)) for number in range(50)]
        results = await asyncio.gather(*jobs, return_exceptions=True)
    assert [isinstance(result, Conflict) for result in results] == [False] * 25 + [True] * 25
    assert sql(tmp_path / "a.db", "SELECT count(*) FROM sessions") == [(25,)]


async def test_the_database_is_beside_the_manifest_unless_it_is_named(config, tmp_path, monkeypatch):
    async with AgentPool(config, db="memory") as pool:
        assert (await pool["desk"].run("hi")).content == "desk says: hi"
    assert not list(tmp_path.rglob("*.db"))
    async with AgentPool(config):
        monkeypatch.setenv("AGENTPOOL_DB", f"sqlite:///{tmp_path}/from env/x.db")
    async with AgentPool(config):
        assert sorted(tmp_path.rglob("*.db")) == [tmp_path / ".agentpool/agents.db", tmp_path / "from env/x.db"]
    with pytest.raises(InvalidRequest, match="sqlite:///"):
        AgentPool(config, db="agents.db")


async def test_an_alias_belongs_to_its_owner(pool):
    ann, bob = Caller("ann"), Caller("bob")
    runs = [await submit(pool, "hi", caller=caller, session="mine") for caller in (ann, bob)]
    assert runs[0].session_id != runs[1].session_id
    for hidden in (pool.sessions.get(bob, runs[0].session_id), pool.runner.get(bob, runs[0].id)):
        with pytest.raises(NotFound):
            await hidden
    assert len((await pool.sessions.recent(LOCAL)).items) == 2
    assert (await pool.sessions.recent(Caller("local", "elsewhere", ("admin",)))).items == []


async def test_a_run_that_cannot_be_stored_is_reported_as_failed_and_the_session_recovers(pool, config, upstream):
    path = config.parent / ".agentpool/agents.db"
    run = await submit(pool, script(hold := Hold("")), session="s")
    sql(path, "CREATE TRIGGER full BEFORE INSERT ON messages BEGIN SELECT abs(-9223372036854775808); END")
    upstream.release(hold)
    assert (await outcome_of(pool, run)).error.code == "interrupted"
    sql(path, "DROP TRIGGER full")
    assert (await pool["desk"].run(script(Say("fine")), session_id="s")).content == "fine"
    assert (await pool.runner.get(LOCAL, run.id)).status == "failed"


async def test_pruned_events_are_replaced_by_a_snapshot(pool):
    run = await submit(pool, script(Say("one two three")))
    records = await records_of(pool, run)
    assert await pool.get_context().storage.write(logs.prune, now() - timedelta(hours=1)) == 0
    assert await pool.get_context().storage.write(logs.prune, now()) == 1
    snapshot = await events_of(pool, run, records[1].cursor)
    assert (snapshot[0], text_in(snapshot), snapshot[-1]) == (records[0].event, "one two three", records[-1].event)
    assert await events_of(pool, run, records[-1].cursor) == []


async def test_a_note_is_seen_by_its_sessions_owner_and_goes_with_the_session(pool):
    session = await pool.sessions.create(ann := Caller("ann"))
    await asyncio.gather(*(pool.notes.update(session.id, "test", "count", lambda n: (n or 0) + 1) for _ in range(5)))
    assert await pool.notes.find(ann, "test", key="count") == [(session.id, "count", 5)]
    assert await pool.notes.find(Caller("bob"), "test") == []
    await pool.sessions.delete(ann, session.id)
    assert await pool.notes.find(None, "test") == []
    with pytest.raises(NotFound):
        await pool.notes.put(session.id, "test", "count", 1)


async def test_an_alias_never_stands_in_for_a_deleted_ancestor(pool):
    first = await pool.sessions.create(LOCAL)
    fork = await pool.sessions.fork(LOCAL, first.id)
    await pool.sessions.delete(LOCAL, first.id)
    namesake = await pool.sessions.fork(LOCAL, fork.id, alias=first.id)
    assert (await pool.sessions.lineage(LOCAL, namesake.id)).ancestors == [fork]


async def test_a_run_that_cannot_be_read_fails_and_those_behind_it_go_on(pool, config, upstream):
    prompts = script(hold := Hold()), "unreadable", script(Say("fine"))
    _, damaged, behind = [await submit(pool, prompt, session="s") for prompt in prompts]
    sql(config.parent / ".agentpool/agents.db", "UPDATE runs SET request = '[]' WHERE prompt = 'unreadable'")
    upstream.release(hold)
    assert "could not be read" in (await outcome_of(pool, damaged)).error.message
    assert (await outcome_of(pool, behind)).reply.content == "fine"


async def test_a_run_that_cannot_be_stored_does_not_fail_those_flushed_with_it(open_pool, config):
    together, done = asyncio.Barrier(2), asyncio.Event()

    class Keeper(MessageNode):
        async def process(self, turn):
            await together.wait()
            turn.remember(turn.input.text, True)
            await done.wait()
            return "kept"

    pool = await open_pool(Keeper("keeper"))
    refusal = "CREATE TRIGGER picky BEFORE INSERT ON journal WHEN new.key = '#bad' BEGIN SELECT raise(ABORT, 'no'); END"
    sql(config.parent / ".agentpool/agents.db", refusal)
    bad, good = [await submit(pool, prompt, node="keeper") for prompt in ("bad", "good")]
    assert (await outcome_of(pool, bad)).type == "run_failed"
    done.set()
    assert (await outcome_of(pool, good)).type == "run_completed"


async def test_a_journal_is_pruned_with_its_events(pool, config):
    await (pool["desk"] | pool["frugal"]).run("hi")
    path = config.parent / ".agentpool/agents.db"
    assert sql(path, "SELECT * FROM journal")
    await pool.get_context().storage.write(logs.prune, now())
    assert sql(path, "SELECT * FROM journal") == []
