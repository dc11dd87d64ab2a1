"""The store on PostgreSQL: broken connections, frozen replicas and outages."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from pathlib import Path

import pytest

from agentpool import AgentPool, MessageNode
from agentpool.errors import InvalidRequest, Unavailable
from agentpool.events import TextDelta
from agentpool.messages import now
from agentpool.store import processes, sessions
from agentpool.store.location import database_at
from tests.support.daemon import DEADLINE, async_wait_until, child_env, free_port
from tests.support.postgres import Postgres, query
from tests.support.runs import LOCAL, events_of, outcome_of, submit

pytestmark = pytest.mark.slow


@pytest.fixture
def db(postgres):
    return postgres.new_database()


def opened(url):
    return database_at(url, Path())


@asynccontextmanager
async def cutting(port, cuts):
    """A relay that cuts the line at each COMMIT while `cuts` lasts: True after it has passed, False before."""
    relays = []

    async def relay(client_in, client_out):
        relays.append(asyncio.current_task())
        server_in, server_out = await asyncio.open_connection("127.0.0.1", port)
        muted = asyncio.Event()

        async def answer():
            with suppress(ConnectionError):
                while (data := await server_in.read(65536)) and not muted.is_set():
                    client_out.write(data)

        answering = asyncio.create_task(answer())
        with suppress(ConnectionError):
            while data := await client_in.read(65536):
                if cuts and b"COMMIT" in data:
                    if cuts.pop():
                        muted.set()
                        server_out.write(data)
                        await answering
                    break
                server_out.write(data)
        client_out.close()
        server_out.close()
        await answering

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
        yield server.sockets[0].getsockname()[1]
        await asyncio.gather(*relays)


@pytest.mark.parametrize("passed", [True, False], ids=["after", "before"])
async def test_a_write_whose_connection_breaks_at_its_commit_is_stored_once(postgres, db, passed):
    cuts = []
    async with cutting(postgres.port, cuts) as port, opened(db.replace(f":{postgres.port}/", f":{port}/")) as database:
        cuts.append(passed)
        session = await database.write(sessions.create, LOCAL)
    assert (cuts, query(db, "SELECT id FROM sessions")) == ([], [(session.id,)])


async def test_a_read_sees_a_single_moment(db):
    def look_twice(connection):
        before = processes.live_ids(connection)
        query(db, "INSERT INTO processes VALUES ('new', 'elsewhere', 1, %s)", [2**52])
        return before, processes.live_ids(connection)

    async with opened(db) as database:
        assert await database.read(look_twice) == (set(), set())
        assert await database.read(processes.live_ids) == {"new"}


class Endless(MessageNode[str, str]):
    def __init__(self):
        super().__init__("desk")
        self.begun, self.stopped = [], []

    async def process(self, turn):
        self.begun.append(turn.input.text)
        try:
            turn.transcript.add_text("half")
            await turn.run.log.sync()
            await asyncio.Event().wait()
        finally:
            self.stopped.append(turn.input.text)


@pytest.fixture
def server():
    with Postgres() as server:
        yield server


def pool_with(node, db):
    pool = AgentPool({"server": {"drain_timeout": 0}, "agents": {"idle": {"model": "scripted"}}}, db=db)
    pool.register(node)
    return pool


@pytest.mark.soak
async def test_runs_whose_callers_leave_while_the_database_is_away_are_cancelled(server):
    async with pool_with(node := Endless(), server.new_database()) as pool:
        left = [await submit(pool, prompt, session="s") for prompt in ("at work", "in line")]
        await events_of(pool, left[0], until=TextDelta)
        await asyncio.to_thread(server.stop)
        for run in left:
            await pool.service.runs.release(run)
        await async_wait_until(lambda: node.stopped)
        await asyncio.to_thread(server.start)
        assert [(await outcome_of(pool, run)).type for run in left] == ["run_cancelled"] * 2
    assert node.begun == ["at work"]


async def test_a_run_that_will_be_recovered_is_not_reported_as_failed_by_a_replica_that_stops_in_an_outage(server):
    async with pool_with(Endless(), db := server.new_database()) as pool:
        run = await submit(pool, "hi", detached=True)
        following = asyncio.create_task(outcome_of(pool, run))
        await events_of(pool, run, until=TextDelta)
        await asyncio.to_thread(server.stop)
        await pool.service.runs.drain(0)
        with pytest.raises(Unavailable):
            await following
    await asyncio.to_thread(server.start)
    assert query(db, "SELECT status FROM runs") == [("running",)]


async def test_heartbeats_go_by_the_clock_of_the_database(db, monkeypatch):
    async with opened(db) as database:
        monkeypatch.setattr(processes, "now", lambda: now() - timedelta(hours=1))
        await database.write(processes.record_heartbeat, "slow")
        monkeypatch.setattr(processes, "now", lambda: now() + timedelta(hours=1))
        await database.write(processes.prune)
        assert await database.read(processes.live_ids) == {"slow"}
        monkeypatch.setattr(processes, "REPLICA_DEAD_AFTER", timedelta(0))
        assert await database.read(processes.live_ids) == set()
        await database.write(processes.prune)
    assert query(db, "SELECT * FROM processes") == []


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("CREATE TABLE agentpool_version AS SELECT '9999' AS version_num", "newer"),
        ("CREATE TABLE messages (body text)", "another program"),
    ],
)
async def test_a_database_of_a_newer_release_or_another_program_is_refused_untouched(db, statement, reason):
    query(db, statement)
    with pytest.raises(Unavailable, match=reason):
        await opened(db).__aenter__()
    assert query(db, "SELECT count(*) FROM pg_tables WHERE schemaname = 'public'") == [(1,)]


async def test_a_server_that_is_not_there_is_named_without_the_password():
    address = f"127.0.0.1:{free_port()}/pool"
    with pytest.raises(Unavailable, match=address) as raised:
        await opened(f"postgres://ann:very-secret@{address}").__aenter__()
    assert "very-secret" not in str(raised.value)


async def test_text_that_postgres_refuses_is_the_callers_mistake(db):
    async with AgentPool(db=db) as pool:
        with pytest.raises(InvalidRequest, match="character"):
            await pool.service.sessions.recent(LOCAL, node="a\0b")
        assert (await pool.service.sessions.create(LOCAL, title="a\0b")).id


def test_a_missing_extra_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "dbos", None)
    with pytest.raises(InvalidRequest, match=r"needs the 'postgres' extra; run: .*pip install .*psycopg"):
        AgentPool(db="postgresql://127.0.0.1/pool")


@pytest.mark.soak
def test_a_daemon_on_sqlite_imports_nothing_of_postgres():
    program = """
import asyncio, sys
from agentpool import AgentPool

async def main():
    async with AgentPool(db="memory") as pool:
        await pool.service.runs.adopt_orphans()

asyncio.run(main())
print([name for name in sys.modules if name.startswith(("dbos", "psycopg")) or ".postgres" in name])
"""
    done = subprocess.run([sys.executable, "-c", program], env=child_env(), capture_output=True, timeout=DEADLINE)
    assert done.stdout.strip() == b"[]", done.stderr
