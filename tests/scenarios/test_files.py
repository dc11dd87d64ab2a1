"""The file of a tool, a function or a team's member reaches the user on every protocol, as a part or as a link."""

import inspect
import json
import re

import httpx2
import pytest

from tests.scenarios.drivers.slack import DirectMessages, stand_in, with_slack
from tests.scenarios.stage import Stage
from tests.support import reports
from tests.support.daemon import DEADLINE, async_wait_until
from tests.support.upstream import Call, Say, script

MANIFEST = {
    "model_variants": {"house": {"identifier": "openai:desk", "base_url": "${UPSTREAM_URL}"}},
    "agents": {
        "desk": {"model": "house", "tools": ["reports.sales"]},
        "exporter": {"type": "python", "import_path": "reports.exporter"},
        "silent": {"type": "python", "import_path": "reports.silent"},
    },
    "teams": {"office": {"mode": "sequential", "members": ["exporter", "desk"]}},
}


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon(json.dumps(with_slack(MANIFEST)), files={"reports.py": inspect.getsource(reports)})


@pytest.fixture(scope="module")
async def stage(daemon, upstream):
    stage = Stage(daemon, upstream, rest=None)
    yield stage
    await stage.disconnect()


async def received(driver, outcome):
    """The data of each file, whether it came by itself or behind a link."""
    assert outcome.status == "completed", outcome
    if isinstance(driver, DirectMessages):  # the upload follows the answer
        uploads = stand_in().uploads
        shared = await async_wait_until(lambda: [key for key, upload in uploads.items() if "channel" in upload])
        return [uploads.pop(key)["data"] for key in shared]
    files = [*outcome.files, *re.findall(r"\[[\w.]+\]\((http\S+)\)", outcome.text)]
    async with httpx2.AsyncClient(timeout=DEADLINE) as http:
        return [file if isinstance(file, bytes) else (await http.get(file)).content for file in files]


@pytest.mark.sample(size=6)
async def test_a_tools_file_comes_once_with_its_answer(driver):
    first = await driver.send("desk", script(Call("sales"), Say("Here are the sales.")))
    assert first.text.startswith("Here are the sales.")
    assert await received(driver, first) == [reports.CSV]
    later = await driver.send("desk", script(Say("Seven.")), first.session)
    assert (later.text, later.files) == ("Seven.", ())


@pytest.mark.soak
async def test_a_members_file_comes_with_the_teams_answer(driver):
    assert await received(driver, await driver.send("office", "Go")) == [reports.CSV]


@pytest.mark.soak
@pytest.mark.parametrize("size", [3, 600_000, 2_000_000])
async def test_an_answer_may_be_a_file_alone(driver, size):
    if isinstance(driver, DirectMessages):
        pytest.skip("Slack gets only the upload, and its driver waits for a message")
    assert await received(driver, await driver.send("silent", str(size))) == [b"x" * size]
