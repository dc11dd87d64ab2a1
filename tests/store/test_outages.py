"""A SQLite file that is locked or full, and reads beside writes."""

import asyncio
import sqlite3
import threading
from contextlib import asynccontextmanager, closing

import pytest
from sqlalchemy import select

from agentpool.errors import Unavailable
from agentpool.store import schema, sessions, sqlite
from tests.support.daemon import DEADLINE, async_wait_until
from tests.support.runs import LOCAL, outcome_of, submit
from tests.support.upstream import Hold, script

LONG_TEXT = "long" * 10_000


@asynccontextmanager
async def locked(database):
    with closing(sqlite3.connect(database.path, isolation_level=None)) as outsider:
        outsider.execute("BEGIN IMMEDIATE")
        yield "locked"


@asynccontextmanager
async def full(database):
    """At its page limit, SQLite gives the error of a full disk."""

    def set_limit(pages):
        return database.exclusive(
            lambda connection: connection.exec_driver_sql(f"PRAGMA max_page_count = {pages}").all()
        )

    await set_limit(1)
    yield "full"
    await set_limit(2**30)


@pytest.mark.parametrize("fault", [locked, full])
async def test_an_outage_pauses_runs_and_refuses_new_ones_while_reads_go_on(
    fault, open_pool, tmp_path, upstream, monkeypatch, caplog
):
    monkeypatch.setattr(sqlite, "LOCKED_AFTER", 0.1)
    monkeypatch.setattr(sqlite, "RETRY_INTERVAL", 0.05)
    pool = await open_pool(db=f"sqlite:///{tmp_path}/pool.db")
    database, runs = pool.get_context().storage, pool.service.runs
    run = await submit(pool, script(hold := Hold("", LONG_TEXT)), detached=True)
    await async_wait_until(lambda: upstream.is_holding(hold))
    await runs.check_ready()
    async with fault(database) as reason:
        upstream.release(hold)
        await async_wait_until(lambda: database.is_unreachable)
        for refused in runs.check_ready(), submit(pool, LONG_TEXT):
            with pytest.raises(Unavailable, match=reason):
                await refused
        assert (await runs.get(LOCAL, run.id)).status == "running"
    assert (await outcome_of(pool, run)).reply.content == LONG_TEXT
    await async_wait_until(lambda: not database.is_unreachable)
    await runs.check_ready()
    assert (caplog.text.count(reason), caplog.text.count("takes writes again")) == (1, 1)


async def test_a_slow_read_delays_neither_a_write_nor_another_read(store):
    finished = threading.Event()
    async with store.open() as database:
        slow = database.read(lambda _: finished.wait(DEADLINE))
        created = await database.write(sessions.create, LOCAL)
        assert await database.read(sessions.by_id, created.id) == created
        assert not slow.done()
        finished.set()


async def test_a_result_that_was_not_read_to_its_end_hides_no_later_write(store):
    def begin_reading(connection):
        next(result := connection.execute(select(schema.sessions.c.id)))
        return result

    async with store.open() as database:
        await asyncio.gather(*(database.write(sessions.create, LOCAL) for _ in range(5)))
        unfinished = [await database.read(begin_reading) for _ in range(8)]
        created = await database.write(sessions.create, LOCAL)
        assert [await database.read(sessions.by_id, created.id) for _ in unfinished] == [created] * 8
