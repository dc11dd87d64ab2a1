"""Pools in the test's own process, served as a network daemon serves them."""

from contextlib import asynccontextmanager

import pytest

from agentpool import AgentPool
from agentpool_server.app import serving
from tests.support.daemon import async_wait_until

FREQUENT = "*/1 * * * * *"
"""Every second in a daemon. The fixture `short_intervals` speeds it up for pools in the test's process."""
ALWAYS_BOTH = pytest.mark.parametrize(
    "db", ["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)], indirect=True
)
ERRORS = {"response_schema": {"type": "inline", "fields": {"error_rate": "float | None", "note": "str | None"}}}


def manifest(upstream, **agents):
    model = {"identifier": "openai:desk", "base_url": upstream.url, "api_key": "none"}
    return {
        "server": {"drain_timeout": 0},
        "resilience": {"retry": {"attempts": 1}},
        "agents": {name: {"model": model, **agent} for name, agent in agents.items()},
    }


def alert(url, **more):
    return {"metric": "error_rate", "operator": "gt", "threshold": 5, "webhook": url, **more}


def me(pool):
    return pool.get_context().local_caller


@asynccontextmanager
async def served(source, db="memory"):
    pool = AgentPool(source, db=db)
    async with serving(pool, []):
        yield pool


async def executions(pool, name="monitor"):
    return (await pool.service.triggers.executions(me(pool), name)).items


async def ended(pool, count, name="monitor"):
    """The executions that have ended, the oldest first, once there are this many."""

    async def enough():
        found = [each for each in reversed(await executions(pool, name)) if each.ended_at]
        return len(found) >= count and found

    return await async_wait_until(enough)


async def checked(pool, run_id, name="monitor"):
    """A run's execution, once its alerts have been checked and their messages dealt with."""

    async def done():
        (found,) = (each for each in await executions(pool, name) if each.run_id == run_id)
        return found.alerts and all(result.delivery != "pending" for result in found.alerts) and found

    return await async_wait_until(done)


async def skipped(pool, reason, name="monitor"):
    async def seen():
        (state,) = await pool.service.triggers.states(me(pool), name)
        return reason in (state.skipped_because or "") and state

    return await async_wait_until(seen)
