"""Writes that run side by side on PostgreSQL. A transaction that blocks in a test stands for a frozen replica."""

import asyncio
import threading
from contextlib import aclosing, asynccontextmanager

import psycopg
import pytest
from sqlalchemy import func, select

from agentpool import AgentPool, MessageNode
from agentpool.errors import Unavailable
from agentpool.messages import Message
from agentpool.requests import RunRequest
from agentpool.runs import transitions
from agentpool.runs.limits import RunCapacity
from agentpool.store import locks, schema, sessions
from agentpool.store.postgres import writers
from tests.store.databases import Store
from tests.support.daemon import DEADLINE, async_wait_until
from tests.support.runs import LOCAL, outcome_of, submit

pytestmark = pytest.mark.slow


@pytest.fixture
def store(postgres):
    return Store(postgres.new_database())


class Talker(MessageNode[str, str]):
    """Writes each word that is put into its queue, until None."""

    def __init__(self):
        super().__init__("desk")
        self.words = {}

    def queue(self, prompt):
        return self.words.setdefault(prompt, asyncio.Queue())

    async def process(self, turn):
        while word := await self.queue(turn.input.text).get():
            turn.transcript.add_text(word)
        return "done"


def pool_with(node, store, **limits):
    manifest = {"server": {"drain_timeout": 0}, "limits": limits, "agents": {"idle": {"model": "scripted"}}}
    pool = AgentPool(manifest, db=store.url)
    pool.register(node)
    return pool


@asynccontextmanager
async def frozen_after(database, work):
    """Run `work` in a write, which commits once the block has ended."""
    inside, thawed = threading.Event(), threading.Event()

    def freeze(connection):
        work(connection)
        inside.set()
        assert thawed.wait(DEADLINE)

    writing = database.write(freeze)
    try:
        await async_wait_until(inside.is_set)
        yield
    finally:
        thawed.set()
    await writing


def count_up(connection, alias):
    session = sessions.get(connection, LOCAL, alias)
    sessions.update(connection, session.id, state=session.state + 1)


async def test_a_frozen_writer_delays_no_other_session_and_loses_its_lock_to_a_waiter(store, caplog):
    async with store.open() as frozen, store.open() as other:
        for alias in "held", "free":
            await other.write(sessions.create, LOCAL, alias=alias, state=0)
        async with frozen_after(frozen, lambda connection: count_up(connection, "held")):
            waiting = other.write(count_up, "held")
            await other.write(count_up, "free")
            assert not waiting.done()
            await waiting
            assert "stalled while it held locks" in caplog.text
    assert store.sql("SELECT alias, state FROM sessions ORDER BY alias") == [("free", "1"), ("held", "2")]


async def test_a_writer_that_freezes_in_a_pipeline_loses_its_lock_too(store):
    """psycopg sends many rows as a pipeline. Until that ends, the backend is not idle, so no timeout applies."""
    inside, thawed = threading.Event(), threading.Event()

    def freeze(connection):
        count_up(connection, "held")
        with (driver := connection.connection.driver_connection).pipeline():
            driver.execute("SELECT 1")
            inside.set()
            assert thawed.wait(DEADLINE)

    async with store.open() as frozen, store.open() as other:
        await other.write(sessions.create, LOCAL, alias="held", state=0)
        writing = frozen.write(freeze)
        try:
            await async_wait_until(inside.is_set)
            await other.write(count_up, "held")
        finally:
            thawed.set()
        await writing
    assert store.sql("SELECT state FROM sessions") == [("2",)]


async def test_a_locked_session_holds_up_only_its_own_run_and_keeps_its_writes_in_order(store):
    def has_stored(run, word):
        return any(word in batch for (batch,) in store.sql(f"SELECT batch FROM events WHERE run_id = '{run.id}'"))

    async with pool_with(node := Talker(), store) as pool:
        held, free = [await submit(pool, prompt, session=prompt) for prompt in ("held", "free")]
        with psycopg.connect(store.url) as outsider:
            outsider.execute("SELECT FROM sessions WHERE alias = 'held' FOR UPDATE")
            behind = [asyncio.create_task(submit(pool, str(number), session="held")) for number in range(4)]
            for prompt in "held", "free":
                node.queue(prompt).put_nowait("oranges")
            await async_wait_until(lambda: has_stored(free, "oranges"))
            node.queue("free").put_nowait(None)
            assert (await outcome_of(pool, free)).type == "run_completed"
            assert not has_stored(held, "oranges")
        await asyncio.gather(*behind)
        await async_wait_until(lambda: has_stored(held, "oranges"))
        assert [prompt for (prompt,) in store.sql("SELECT prompt FROM runs ORDER BY number")][2:] == list("0123")


async def test_a_lock_that_is_never_released_fails_the_request_and_is_logged(store, monkeypatch, caplog):
    monkeypatch.setattr(writers, "MAX_LOCK_WAIT", 0.2)
    monkeypatch.setattr(writers, "FROZEN_AFTER", 0.1)
    async with store.open() as database:
        with psycopg.connect(store.url) as outsider:
            outsider.execute("LOCK TABLE runs")
            with pytest.raises(Unavailable, match="locked"):
                await database.check_writable()
        await database.check_writable()
    assert "for a lock" in caplog.text


async def test_a_follower_misses_no_run_that_was_inserted_early_and_committed_late(store):
    def store_run(connection):
        request = RunRequest(node="desk", messages=(Message.user("late"),), caller=LOCAL)
        transitions.submit(connection, request, RunCapacity(pool.manifest.limits, "elsewhere", 0))

    async with (
        pool_with(Talker(), store) as pool,
        store.open() as slow,
        aclosing(pool.service.runs.bus.follow_new_runs(LOCAL)) as arrivals,
    ):
        await anext(arrivals)
        async with frozen_after(slow, store_run):
            await submit(pool, "early")
            assert [run.prompt for run in await anext(arrivals)] == ["early"]
        assert [run.prompt for run in await anext(arrivals)] == ["late"]


async def test_replicas_together_keep_a_users_limit_and_one_run_for_each_idempotency_key(store):
    limits = {"concurrent_runs_per_user": 3}
    async with pool_with(Talker(), store, **limits) as one, pool_with(Talker(), store, **limits) as two:
        sent = [submit(pool, "hi", idempotency_key=str(number)) for number in range(4) for pool in (one, two)]
        sent += [submit(pool, "hi", session=f"shared {number}") for number in range(2) for pool in (two, one)]
        sent += [submit(pool, "hi") for _ in range(4) for pool in (one, two)]
        assert len({run.id for run in await asyncio.gather(*sent)}) == 4 + 4 + 8
        assert dict(store.sql("SELECT status, count(*) FROM runs GROUP BY status")) == {"running": 3, "queued": 13}
        assert store.sql("SELECT count(*) FROM sessions") == [(4 + 2 + 8,)]


@pytest.mark.parametrize("names", [(), ("a",), ("a", "b")], ids=["forgotten", "one", "in opposite orders"])
async def test_writes_that_count_and_then_insert_never_see_the_same_count(store, names):
    def add_next(connection, names):
        for name in names:
            locks.lock(connection, name)
        count = connection.scalar(select(func.count()).select_from(schema.sessions))
        sessions.create(connection, LOCAL, state=count)

    async def add_some(database, names):
        for _ in range(5):
            await database.write(add_next, names)

    async with store.open() as one, store.open() as two:
        await asyncio.gather(add_some(one, names), add_some(two, names[::-1]))
    assert sorted(int(state) for (state,) in store.sql("SELECT state FROM sessions")) == list(range(10))
