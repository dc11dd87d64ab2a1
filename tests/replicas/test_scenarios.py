"""Part of the scenario suite, on two replicas behind nginx. `pytest tests/scenarios --postgres` runs all of it so."""

import httpx2
import pytest

from tests.scenarios import test_across, test_turns
from tests.scenarios.backend import discover, manifest_of
from tests.scenarios.drivers.slack import with_slack
from tests.scenarios.stage import DRIVERS, Stage
from tests.support.daemon import DEADLINE, write_manifest
from tests.support.replicas import replicas_for

pytestmark = pytest.mark.soak

PROTOCOL = "chat-streamed"
NATIVE = discover()["native"]

globals().update(
    (name, test) for name, test in vars(test_turns).items() if name.startswith("test_") and "unknown_agent" not in name
)
test_a_session_goes_through_every_protocol = (
    test_across.test_one_session_goes_through_every_protocol_and_each_turn_is_seen_once
)


@pytest.fixture(scope="module")
def replicas(postgres, tmp_path_factory):
    folder = write_manifest(tmp_path_factory.mktemp("scenarios"), "").parent
    with (
        NATIVE.define(folder) as entry,
        replicas_for(folder, with_slack(manifest_of([(NATIVE, entry)])), postgres) as replicas,
    ):
        yield replicas


@pytest.fixture(scope="module")
async def stage(replicas, upstream):
    async with httpx2.AsyncClient(base_url=f"{replicas.url}/api/v1", timeout=DEADLINE) as rest:
        stage = Stage(replicas, upstream, rest)
        yield stage
        await stage.disconnect()


@pytest.fixture
def backend():
    return NATIVE


@pytest.fixture
async def driver(stage):
    return await stage.driver(PROTOCOL)


@pytest.mark.parametrize("name", [name for name in DRIVERS if "stdio" not in name])
async def test_an_approval_from_one_replica_is_answered_on_the_other(replicas, stage, backend, name):
    asker, answerer = DRIVERS["rest"](replicas[0]), DRIVERS[name](replicas[1])
    async with asker.connect(), answerer.connect():
        refund = await stage.raise_refund(asker, backend.agent)
        outcome = await refund.answer_on(answerer)
    assert (outcome.status, outcome.text) == ("completed", refund.result), outcome
    assert (stage.times_run(refund), await stage.statuses(refund.session)) == (1, ["completed"])
