"""Which runs move between replicas. The one that takes them is a pool in this process."""

import asyncio
from contextlib import asynccontextmanager

import httpx2
import pytest

from agentpool import AgentPool
from agentpool.messages import now
from tests.support.daemon import DEADLINE, async_wait_until, write_manifest
from tests.support.postgres import query
from tests.support.runs import LOCAL, outcome_of, submit
from tests.support.upstream import Hold, script

pytestmark = pytest.mark.soak

MANIFEST = """
server: {drain_timeout: 0}
limits: {concurrent_runs: 1}
agents:
  desk:
    model: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}"}
"""
WORKFLOWS = "agentpool_dbos.workflow_status"


@pytest.fixture
def db(postgres):
    return postgres.new_database()


@pytest.fixture
def config(tmp_path):
    return write_manifest(tmp_path, MANIFEST)


@asynccontextmanager
async def replica(config, db):
    async with AgentPool(config, db=db) as pool:
        await pool.service.runs.adopt_orphans()
        yield pool


async def test_a_full_replica_passes_on_a_run_unless_it_needs_its_caller(start_daemon, config, db, upstream):
    daemon = start_daemon(config, "--db", db, "--protocol", "rest")
    async with replica(config, db) as full, httpx2.AsyncClient(timeout=DEADLINE, trust_env=False) as http:
        busy = await submit(full, script(hold := Hold()))
        bound = await submit(full, "bound")
        free = await submit(full, "free", detached=True)
        assert (await outcome_of(full, free)).reply.content == "desk says: free"
        assert (await full.service.runs.get(LOCAL, free.id)).process_id != busy.process_id
        assert (await http.get(f"{daemon.url}/api/v1/runs/{bound.id}")).json()["status"] == "queued"
        upstream.release(hold)
        assert (await outcome_of(full, bound)).reply.content == "desk says: bound"
        assert (await full.service.runs.get(LOCAL, bound.id)).process_id == busy.process_id

        await async_wait_until(lambda: {*query(db, f"SELECT status FROM {WORKFLOWS}")} == {("SUCCESS",)})
        await full.service.runs._dispatcher.prune(now())
        assert query(db, f"SELECT * FROM {WORKFLOWS}") == []


@pytest.mark.parametrize("status", ["PENDING", "ERROR"], ids=["taker-died", "offer-failed"])
async def test_a_run_whose_offer_failed_is_still_taken(config, db, upstream, status):
    async with replica(config, db) as leaving:
        await submit(leaving, script(hold := Hold()), detached=True)
        run = await submit(leaving, "next", detached=True)
        draining = asyncio.create_task(leaving.service.runs.drain(DEADLINE))
        await async_wait_until(lambda: query(db, f"SELECT * FROM {WORKFLOWS}"))
        upstream.release(hold)
        await draining
    query(db, f"UPDATE {WORKFLOWS} SET status = %s, executor_id = 'proc_gone'", [status])
    async with replica(config, db) as staying:
        assert (await outcome_of(staying, run)).reply.content == "desk says: next"
