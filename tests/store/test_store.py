import asyncio
from contextlib import aclosing
from datetime import timedelta

import pytest

from agentpool import AgentPool, MessageNode
from agentpool.errors import Conflict, InvalidRequest, NotFound, Unavailable
from agentpool.events import TextDelta
from agentpool.messages import now
from agentpool.requests import Caller
from agentpool.store import logs, sessions
from agentpool.store.sqlite import SqliteDatabase
from tests.store.databases import sql
from tests.support import shop
from tests.support.daemon import async_wait_until
from tests.support.runs import LOCAL, events_of, outcome_of, records_of, submit, text_in
from tests.support.upstream import Call, Hold, Say, script


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("CREATE TABLE agentpool_version AS SELECT '9999' AS version_num", "newer"),
        ("CREATE TABLE messages (text)", "another program"),
        (None, "not a database"),
    ],
)
async def test_a_database_of_a_newer_release_or_another_program_is_refused_untouched(tmp_path, statement, reason):
    path = tmp_path / "other.db"
    sql(path, statement) if statement else path.write_text("just some notes\n" * 20)
    before = path.read_bytes()
    with pytest.raises(Unavailable, match=reason):
        await SqliteDatabase(path).__aenter__()
    assert path.read_bytes() == before


async def test_one_failing_job_does_not_undo_those_committed_with_it(store):
    async with store.open() as database:
        jobs = [database.write(sessions.create, LOCAL, alias=str(number % 25)) for number in range(50)]
        results = await asyncio.gather(*jobs, return_exceptions=True)
    assert [isinstance(result, Conflict) for result in results] == [False] * 25 + [True] * 25
    assert store.sql("SELECT count(*) FROM sessions") == [(25,)]


async def test_processes_that_start_together_share_one_schema_and_write_as_if_in_turn(store):
    def count_up(connection):
        session = sessions.find(connection, LOCAL, "s") or sessions.create(connection, LOCAL, alias="s", state=0)
        sessions.update(connection, session.id, state=session.state + 1)
        return session.state

    async def process():
        async with store.open() as database:
            await together.wait()
            return [await database.write(count_up) for _ in range(25)]

    together = asyncio.Barrier(4)
    counts = await asyncio.gather(*(process() for _ in range(4)))
    assert sorted(count for counted in counts for count in counted) == list(range(100))


async def test_of_two_processes_that_answer_an_approval_at_once_one_wins(open_pool, store, config):
    pools = [await open_pool(db=store.url) for _ in range(2)]
    run = await submit(pools[0], script(Call("refund", order_id=7), Say("{result}")))
    [asked] = (await outcome_of(pools[1], run)).interrupts
    answers = await asyncio.gather(*(pool.approve(asked.id) for pool in pools), return_exceptions=True)
    assert sorted(isinstance(answer, Conflict) for answer in answers) == [False, True]
    assert shop.ledger(config.parent) == ["refund 7"]


async def test_a_run_is_seen_arriving_and_is_cancelled_from_another_process(open_pool, store, upstream):
    owner, other = [await open_pool(db=store.url) for _ in range(2)]
    async with aclosing(other.service.runs.bus.follow_new_runs(LOCAL)) as arrivals:
        assert await anext(arrivals) == []
        run = await submit(owner, script(hold := Hold()))
        assert [found.id for found in await anext(arrivals)] == [run.id]
    await events_of(other, run, until=TextDelta)
    await other.service.runs.cancel(LOCAL, run.id)
    assert (await outcome_of(other, run)).type == "run_cancelled"
    await async_wait_until(lambda: upstream.hung_up(hold))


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
    for hidden in (pool.service.sessions.get(bob, runs[0].session_id), pool.service.runs.get(bob, runs[0].id)):
        with pytest.raises(NotFound):
            await hidden
    assert len((await pool.service.sessions.recent(LOCAL)).items) == 2
    assert (await pool.service.sessions.recent(Caller("local", "elsewhere", ("admin",)))).items == []


async def test_a_run_that_cannot_be_stored_is_reported_as_failed_and_the_session_recovers(pool, store, upstream):
    run = await submit(pool, script(hold := Hold("")), session="s")
    store.refuse_inserts("messages", as_if_full=True)
    upstream.release(hold)
    assert (await outcome_of(pool, run)).error.code == "interrupted"
    store.allow_inserts()
    assert (await pool["desk"].run(script(Say("fine")), session_id="s")).content == "fine"
    assert (await pool.service.runs.get(LOCAL, run.id)).status == "failed"


async def test_pruned_events_are_replaced_by_a_snapshot(pool):
    run = await submit(pool, script(Say("one two three")))
    records = await records_of(pool, run)
    assert await logs.prune(pool.get_context().storage, now() - timedelta(hours=1)) == 0
    assert await logs.prune(pool.get_context().storage, now()) == 1
    snapshot = await events_of(pool, run, records[1].cursor)
    assert (snapshot[0], text_in(snapshot), snapshot[-1]) == (records[0].event, "one two three", records[-1].event)
    assert await events_of(pool, run, records[-1].cursor) == []


async def test_a_note_is_seen_by_its_sessions_owner_and_is_deleted_with_the_session(pool):
    session = await pool.service.sessions.create(ann := Caller("ann"))
    await asyncio.gather(
        *(pool.service.notes.update(session.id, "test", "count", lambda n: (n or 0) + 1) for _ in range(5))
    )
    assert await pool.service.notes.find(ann, "test", key="count") == [(session.id, "count", 5)]
    assert await pool.service.notes.find(Caller("bob"), "test") == []
    await pool.service.sessions.delete(ann, session.id)
    assert await pool.service.notes.find(None, "test") == []
    with pytest.raises(NotFound):
        await pool.service.notes.put(session.id, "test", "count", 1)


async def test_an_alias_is_never_taken_for_a_deleted_ancestor(pool):
    first = await pool.service.sessions.create(LOCAL)
    fork = await pool.service.sessions.fork(LOCAL, first.id)
    await pool.service.sessions.delete(LOCAL, first.id)
    namesake = await pool.service.sessions.fork(LOCAL, fork.id, alias=first.id)
    assert (await pool.service.sessions.lineage(LOCAL, namesake.id)).ancestors == [fork]


async def test_a_run_that_cannot_be_read_fails_and_those_behind_it_go_on(pool, store, upstream):
    prompts = script(hold := Hold()), "unreadable", script(Say("fine"))
    _, damaged, behind = [await submit(pool, prompt, session="s") for prompt in prompts]
    store.sql("UPDATE runs SET request = '[]' WHERE prompt = 'unreadable'")
    upstream.release(hold)
    assert "could not be read" in (await outcome_of(pool, damaged)).error.message
    assert (await outcome_of(pool, behind)).reply.content == "fine"


async def test_a_run_that_cannot_be_stored_does_not_fail_those_flushed_with_it(open_pool, store):
    together, done = asyncio.Barrier(2), asyncio.Event()

    class Keeper(MessageNode):
        async def process(self, turn):
            await together.wait()
            turn.remember(turn.input.text, True)
            await done.wait()
            return "kept"

    pool = await open_pool(Keeper("keeper"), db=store.url)
    store.refuse_inserts("journal", "new.key = '#bad'")
    bad, good = [await submit(pool, prompt, node="keeper") for prompt in ("bad", "good")]
    assert (await outcome_of(pool, bad)).type == "run_failed"
    done.set()
    assert (await outcome_of(pool, good)).type == "run_completed"


async def test_a_journal_is_pruned_with_its_events_unless_it_holds_checkpoints(pool, store):
    await pool["desk"].run(script(Call("pay", order_id=1), Say("paid")))
    [lone] = set(store.sql("SELECT run_id FROM journal"))
    await (pool["desk"] | pool["frugal"]).run("hi")
    [team] = set(store.sql("SELECT run_id FROM journal")) - {lone}
    await logs.prune(pool.get_context().storage, now())
    assert set(store.sql("SELECT run_id FROM journal")) == {team}
    await logs.prune_checkpoints(pool.get_context().storage, now())
    assert store.sql("SELECT * FROM journal") == []
