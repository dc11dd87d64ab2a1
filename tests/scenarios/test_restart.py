"""A waiting turn outlives the daemon and its client."""

import asyncio

import pytest

from tests.scenarios.stage import DRIVERS, selected

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
async def left_waiting(stage, request):
    """A finished task for each backend and driver, so that one restart serves them all and each fails alone."""

    async def raise_on(agent, name):
        return await stage.raise_refund(await stage.driver(name), agent)

    cases = [item.callspec.params for item in selected(request.session) if item.module is request.module]
    pairs = [(case["backend"], case["name"]) for case in cases]
    tasks = {pair: asyncio.create_task(raise_on(*pair)) for pair in pairs}
    await asyncio.gather(*tasks.values(), return_exceptions=True)
    await stage.crash()
    return tasks


@pytest.mark.parametrize("name", DRIVERS)
async def test_an_approval_is_answered_after_a_restart_and_the_tool_runs_once(left_waiting, stage, backend, name):
    refund = left_waiting[backend.agent, name].result()
    assert (stage.times_run(refund), await stage.statuses(refund.session)) == (0, ["waiting"])
    outcome = await refund.answer_on(await stage.driver(name))
    assert (outcome.status, outcome.text) == ("completed", refund.result), outcome
    assert (stage.times_run(refund), await stage.statuses(refund.session)) == (1, ["completed"])
