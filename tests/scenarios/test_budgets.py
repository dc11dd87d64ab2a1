"""A spent budget refuses a turn on every protocol, and says when it renews."""

import json
import re

import httpx2
import pytest

from tests.scenarios.drivers.slack import with_slack
from tests.scenarios.stage import Stage
from tests.spend.pools import manifest
from tests.support.daemon import DEADLINE
from tests.support.upstream import script


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    """A daemon of its own, since the budget would stop the other scenarios."""
    daemon = start_module_daemon(json.dumps(with_slack(manifest({"per_user": "0.01/month"}))))
    run = httpx2.post(f"{daemon.url}/api/v1/agents/desk/invoke", json={"input": "Hello"}, timeout=DEADLINE)
    assert run.json()["status"] == "completed"
    return daemon


@pytest.fixture(scope="module")
async def stage(daemon, upstream):
    stage = Stage(daemon, upstream, rest=None)
    yield stage
    await stage.disconnect()


async def test_a_spent_budget_refuses_the_turn(driver, upstream):
    outcome = await driver.send("desk", prompt := script())
    assert outcome.status == "failed"
    assert re.search(r"budget of \$0.01/month is spent. It renews at \d{4}-\d\d-01T00:00:00Z", outcome.error)
    assert upstream.requests_for(prompt) == []
