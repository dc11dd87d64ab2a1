"""A waiting turn outlives the daemon and its client."""

import asyncio

import pytest

from tests.scenarios.stage import DRIVERS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
async def left_waiting(stage, backend):
    """A finished task for each driver, so that one restart serves them all and each fails alone."""

    async def raise_on(name):
        return await stage.raise_refund(await stage.driver(name), backend.agent)

    tasks = {name: asyncio.create_task(raise_on(name)) for name in DRIVERS}
    await asyncio.gather(*tasks.values(), return_exceptions=True)
    await stage.crash()
    return tasks


@pytest.mark.parametrize("name", DRIVERS)
async def test_an_approval_is_answered_after_a_restart_and_the_tool_runs_once(left_waiting, stage, name):
    refund = left_waiting[name].result()
    assert (stage.times_run(refund), await stage.statuses(refund.session)) == (0, ["waiting"])
    outcome = await refund.answer_on(await stage.driver(name))
    assert (outcome.status, outcome.text) == ("completed", refund.result), outcome
    assert (stage.times_run(refund), await stage.statuses(refund.session)) == (1, ["completed"])
