"""A SQLite file that is locked or full, and reads beside writes."""

import asyncio
import sqlite3
import threading
from contextlib import asynccontextmanager, closing

import httpx2
import pytest
from sqlalchemy import select

from agentpool import AgentPool, open_files
from agentpool.cancellation import in_background
from agentpool.errors import NotFound, Unavailable
from agentpool.store import schema, sessions, sqlite
from agentpool.store.database import wait_for_database
from agentpool_server import daemon
from agentpool_server.app import create_protocol_routes
from agentpool_server.reloader import ManifestReloader
from agentpool_server.security.guard import LocalAdminPolicy
from tests.support.daemon import DEADLINE, async_wait_until, is_listening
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


async def test_writes_that_wait_out_an_outage_keep_their_order(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "LOCKED_AFTER", 0.05)
    order = []
    async with sqlite.SqliteDatabase(tmp_path / "pool.db") as database:
        with wait_for_database():
            async with locked(database):
                first = database.write(lambda _: order.append(1))
                await async_wait_until(lambda: database.is_unreachable)
            await asyncio.gather(first, database.write(lambda _: order.append(2)))
    assert order == [1, 2]


async def test_an_outage_lasts_until_every_waiting_write_is_done(tmp_path, monkeypatch):
    """A write that fails for its own reason makes the others run singly, so the file can take some and not all."""
    monkeypatch.setattr(sqlite, "LOCKED_AFTER", 0.05)
    monkeypatch.setattr(sqlite, "RETRY_INTERVAL", 0.01)
    disk_full = sqlite3.OperationalError("database or disk is full")
    disk_full.sqlite_errorcode = sqlite3.SQLITE_FULL
    errors = [disk_full]

    def large_write(_):
        if errors:
            raise errors.pop()

    async with sqlite.SqliteDatabase(tmp_path / "pool.db") as database:
        async with locked(database):
            with wait_for_database():
                refused, large = database.write(sessions.get, LOCAL, "unknown"), database.write(large_write)
            with pytest.raises(Unavailable):  # by now the two are waiting
                await database.write(sessions.create, LOCAL)
        with pytest.raises(NotFound):
            await refused
        await asyncio.wait_for(large, DEADLINE)


async def test_a_command_gives_up_on_a_file_that_stays_locked(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "LOCK_TIMEOUT", 0.1)
    monkeypatch.setattr(sqlite, "RETRY_INTERVAL", 0.01)
    async with locked(database := sqlite.SqliteDatabase(tmp_path / "pool.db")):
        with pytest.raises(Unavailable, match="locked"):
            await database.__aenter__()


@pytest.mark.sample()
@pytest.mark.parametrize("once_open", [False, True])
async def test_a_daemon_waits_for_a_locked_file_and_says_so(once_open, config, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "LOCK_TIMEOUT", 0)
    monkeypatch.setattr(sqlite, "LOCKED_AFTER", 0.05)
    monkeypatch.setattr(sqlite, "RETRY_INTERVAL", 0.05)
    monkeypatch.setattr(open_files, "raise_limit", lambda: 2**20)
    pool = AgentPool(config, db=f"sqlite:///{tmp_path}/pool.db")
    database, [rest] = pool.get_context().storage, create_protocol_routes(pool, ["rest"])
    outsider = sqlite3.connect(database.path, isolation_level=None)
    if once_open:  # readers are made between opening the file and the first write
        monkeypatch.setattr(database, "_new_readers", lambda: outsider.execute("BEGIN IMMEDIATE").fetchall())
    else:
        outsider.execute("BEGIN IMMEDIATE")
    ready, reloads = asyncio.Event(), ManifestReloader(pool, watch=False)
    options = {"allow_anonymous": False, "local_admins": LocalAdminPolicy(), "on_ready": lambda _: ready.set()}
    with closing(outsider), daemon.reserve("127.0.0.1", 0) as reserved:
        url, port = daemon.url_of(reserved), reserved.getsockname()[1]
        async with (
            in_background(daemon.serve(pool, rest, list, reserved, reloads=reloads, **options)),
            httpx2.AsyncClient(base_url=url, timeout=DEADLINE, headers={"connection": "close"}) as http,
        ):
            await async_wait_until(lambda: is_listening(port))
            for refused in await http.get("/readiness"), await http.post("/api/v1/agents/desk/invoke"):
                assert (refused.status_code, "locked by another" in refused.json()["detail"]) == (503, True)
            assert (await http.get("/health")).status_code == 200
            outsider.rollback()
            await asyncio.wait_for(ready.wait(), DEADLINE)
            assert (await http.post("/api/v1/agents/desk/invoke", json={"input": "Hi"})).json()["status"] == "completed"
