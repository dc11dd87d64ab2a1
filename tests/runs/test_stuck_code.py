"""The user's code cannot hold up other runs, whether it blocks, ignores cancellation or returns far too much."""

import asyncio
import sys

import httpx2
import pytest

from agentpool import AgentPool, cancellation
from agentpool.agents import tool_executor
from agentpool.runs import execution
from tests.support.daemon import DEADLINE, async_wait_until, wait_until, write_manifest
from tests.support.runs import LOCAL, outcome_of, submit
from tests.support.upstream import Call, Say, script

CODE = '''
import asyncio, pathlib, threading

released, started = threading.Event(), []

def block() -> str:
    """Wait in a thread."""
    started.append("block")
    released.wait()
    return "released"

def quick() -> str:
    """Return at once."""
    return "done"

async def stubborn(prompt: str = "") -> str:
    """Retry whatever happens."""
    started.append("stubborn")
    pathlib.Path(__file__).with_name("started").touch()
    while not released.is_set():
        try:
            await asyncio.sleep(0.01)
        except BaseException:
            pass
    return "too late"

def huge(kind: str):
    """Return or raise 20 MB."""
    text = "word " * 4_000_000
    if kind == "error":
        raise ValueError(text)
    return {"dict": {"text": text}, "bytes": text.encode(), "text": text}[kind]

async def babble(prompt: str):
    while True:
        yield "word " * 100

def explode(prompt: str):
    raise ValueError("word " * 4_000_000)
'''
MANIFEST = """
agents:
  desk:
    model: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}"}
    tools: [stuck.block, stuck.quick, stuck.stubborn, stuck.huge]
  mule: {type: python, import_path: stuck.stubborn}
  babbler: {type: python, import_path: stuck.babble}
  bomb: {type: python, import_path: stuck.explode}
limits: {threads_per_function: 2, max_tool_output: 1kB, max_response_size: 100kB, tool_timeout: TIMEOUT}
server: {drain_timeout: 0}
"""


def manifest_in(folder, tool_timeout="1m"):
    return write_manifest(folder, MANIFEST.replace("TIMEOUT", tool_timeout), {"stuck.py": CODE})


@pytest.fixture
async def pool(request, tmp_path, monkeypatch):
    monkeypatch.setattr(tool_executor, "TOOL_GRACE", 0.05)
    monkeypatch.setattr(execution, "NODE_GRACE", 0.3)
    async with AgentPool(manifest_in(tmp_path, getattr(request, "param", "1m")), db="memory") as pool:
        yield pool
        sys.modules["stuck"].released.set()
        await asyncio.gather(*cancellation.abandoned_tasks)


def calling(tool, **arguments):
    return script(Call(tool, **arguments), Say("{result}"))


async def answer_to(pool, prompt, **fields):
    return (await outcome_of(pool, await submit(pool, prompt, **fields))).reply.text


async def test_a_tool_that_has_all_its_threads_delays_only_its_own_calls(pool, caplog):
    runs, stuck = [await submit(pool, calling("block")) for _ in range(3)], sys.modules["stuck"]
    await async_wait_until(lambda: "block has all 2 threads" in caplog.text)
    assert await answer_to(pool, calling("quick")) == "done"
    assert stuck.started == ["block"] * 2
    stuck.released.set()
    assert [(await outcome_of(pool, run)).reply.text for run in runs] == ["released"] * 3


@pytest.mark.parametrize("pool", ["0.1s"], indirect=True)
async def test_a_tool_that_ignores_its_timeout_is_given_up(pool, caplog):
    assert "given up after 0.1 s" in await answer_to(pool, calling("stubborn"))
    assert "stubborn ignores its cancellation" in caplog.text


@pytest.mark.parametrize("node", ["desk", "mule"])
async def test_a_run_that_ignores_cancellation_ends_and_its_session_goes_on(pool, node):
    run = await submit(pool, calling("stubborn"), node, session="s")
    await async_wait_until((pool.manifest.folder / "started").exists)
    await pool.service.runs.cancel(LOCAL, run.id)
    assert (await outcome_of(pool, run)).type == "run_cancelled"
    assert await answer_to(pool, "Hi", session="s") == "desk says: Hi"
    sys.modules["stuck"].released.set()
    await asyncio.gather(*cancellation.abandoned_tasks)
    assert (await pool.service.runs.get(LOCAL, run.id)).status == "cancelled"


@pytest.mark.soak
@pytest.mark.parametrize("node", ["desk", "mule"])
def test_sigterm_stops_a_daemon_whose_code_ignores_cancellation(start_daemon, tmp_path, node):
    daemon = start_daemon(manifest_in(tmp_path))
    body = {"model": node, "messages": [{"role": "user", "content": calling("stubborn")}], "stream": True}
    with httpx2.stream("POST", f"{daemon.url}/v1/chat/completions", json=body, timeout=DEADLINE):
        wait_until((tmp_path / "started").exists)
        assert daemon.terminate() == 0


@pytest.mark.parametrize("kind", ["text", "dict", "bytes", "error"])
async def test_a_huge_result_or_error_is_cut(pool, caplog, kind):
    answer = await answer_to(pool, calling("huge", kind=kind))
    assert "[Truncated: these are the first 1000 of " in answer
    assert len(answer) < 1200 and len(caplog.text) < 5000


async def test_an_agents_endless_output_or_huge_error_is_bounded(pool):
    assert (await outcome_of(pool, await submit(pool, "Hi", "babbler"))).error.code == "limit_exceeded"
    assert len((await outcome_of(pool, await submit(pool, "Hi", "bomb"))).error.message) < 70_000
