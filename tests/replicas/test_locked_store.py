"""A replica that starts or stops while some of its sessions are locked."""

import psycopg
import pytest

from agentpool.store.locks import advisory_key
from agentpool.store.postgres import writers
from tests.spend.pools import ADA, BOB, manifest
from tests.support.daemon import async_wait_until
from tests.support.pool_fixtures import open_pool
from tests.support.postgres import query
from tests.support.runs import submit
from tests.support.upstream import Hold, script

__all__ = ["open_pool"]
pytestmark = pytest.mark.slow

LOCK_ADA = "SELECT FROM sessions WHERE alias = 'ada' FOR UPDATE"


@pytest.fixture
def config():
    return manifest({"per_user": "1/day"})


@pytest.fixture
def db(postgres):
    return postgres.new_database()


def status_in(db, session):
    of_session = "FROM runs JOIN sessions ON sessions.id = session_id WHERE alias = %s"
    return query(db, f"SELECT status {of_session}", [session])[0][0]


async def test_a_run_that_waits_for_a_lock_is_handed_on_at_shutdown(open_pool, db, upstream, caplog):
    pool = await open_pool(db=db)
    await submit(pool, script(hold := Hold()), caller=ADA, session="ada", detached=True)
    await async_wait_until(lambda: upstream.is_holding(hold))
    with psycopg.connect(db) as outsider:
        outsider.execute("SELECT pg_advisory_xact_lock(%s)", [advisory_key(("budget", BOB.workspace, "user", "bob"))])
        await submit(pool, "Hello", caller=BOB, session="bob", detached=True)
        await async_wait_until(lambda: "A write has waited" in caplog.text)
        outsider.execute(LOCK_ADA)  # so that handing this run on takes a while
        await pool.service.runs.drain(0)
    assert status_in(db, "bob") == "queued"


@pytest.mark.soak
async def test_a_locked_orphan_delays_neither_a_start_nor_other_orphans(open_pool, db, upstream, monkeypatch):
    monkeypatch.setattr(writers, "MAX_LOCK_WAIT", 0.2)
    first, hold = await open_pool(db=db), Hold()
    for caller in ADA, BOB:
        await submit(first, script(hold), caller=caller, session=caller.user, detached=True)
    await first.service.runs.drain(0)
    upstream.release(hold)
    with psycopg.connect(db) as outsider:
        outsider.execute(LOCK_ADA)
        await (await open_pool(db=db)).service.runs.adopt_orphans()
        await async_wait_until(lambda: status_in(db, "bob") == "completed")
    await async_wait_until(lambda: status_in(db, "ada") == "completed")
