import asyncio
import json
import subprocess
import sys
from contextlib import asynccontextmanager
from itertools import groupby

import httpx2
import openai
import psutil
import pytest
from acp import schema

from tests.protocols.acp.conftest import MANIFEST
from tests.support.acp_client import check_messages, start_editor
from tests.support.daemon import AGENTPOOL, async_wait_until, child_env, free_port, is_listening, write_manifest
from tests.support.shop import ledger
from tests.support.upstream import Call, Calls, Say, script, text_of

pytestmark = pytest.mark.slow

WITH_MCP = """
agents:
  desk:
    model: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: key}
    tools: [{import_path: shop.refund, requires_confirmation: true}]
    mcp_servers:
      - {type: stdio, command: "${PYTHON}", args: [mcp_server.py], enabled_tools: [add]}
"""

EDITORS_SERVER = {
    "name": "mine",
    "command": sys.executable,
    "args": ["mcp_server.py"],
    "env": [{"name": "WHOSE", "value": "the editor's"}],
}
ALL_KINDS_OF_TOOL = Calls(Call("refund", order_id=7), Call("add", a=2, b=3), Call("getenv", name="WHOSE"))
ALL_RESULTS = {"refunded order 7", "5", "the editor's"}


@pytest.fixture(scope="module")
def config(editor):
    """The shared process's manifest. That process continues the sessions that a test's own process leaves."""
    return editor.folder / "agents.yml"


@pytest.fixture(scope="module")
def neighbour(config, start_module_daemon):
    return start_module_daemon(config, "--protocol", "openai", "--protocol", "rest")


async def status_of(pool, session):
    return (await pool.service.runs.recent(pool.get_context().local_caller, session_id=session.id)).items[0].status


async def test_function_tools_and_the_mcp_tools_of_manifest_and_editor_are_called(tmp_path):
    async with start_editor(write_manifest(tmp_path, WITH_MCP)) as editor:
        session = await editor.new_session(schema.McpServerStdio(**EDITORS_SERVER))
        turn = session.start(script(ALL_KINDS_OF_TOOL, Say("{results}")))
        (await session.question()).answer("allow_once")
        assert await turn == "end_turn"
        assert set(session.said().split(" | ")) == ALL_RESULTS
        children = psutil.Process(editor.process.pid).children(recursive=True)
        assert len(children) >= 2
        editor.process.terminate()
        await async_wait_until(lambda: editor.process.returncode is not None)
    assert not [child for child in children if child.is_running()]


@pytest.mark.soak
def test_the_npm_sdk_prompts_allows_and_loads(tmp_path, node):
    config = write_manifest(tmp_path, WITH_MCP)
    prompt = script(ALL_KINDS_OF_TOOL, Say("{results}"))
    seen = json.loads(node("acp.mjs", AGENTPOOL, config, tmp_path, json.dumps([EDITORS_SERVER]), prompt).stdout)
    assert (seen["stopReason"], seen["status"], seen["replayed"]) == ("end_turn", 0, seen["reply"])
    assert set(seen["reply"].split(" | ")) == ALL_RESULTS
    check_messages(seen["received"], seen["sent"])


@asynccontextmanager
async def mcp_on_http(folder, *args):
    port = free_port()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    command = [sys.executable, "mcp_server.py", "--port", str(port), *args]
    server = await asyncio.create_subprocess_exec(*command, cwd=folder, env=child_env(), **quiet)
    try:
        await async_wait_until(lambda: is_listening(port))
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        await server.wait()


@pytest.mark.soak
async def test_an_editors_mcp_server_on_http_serves_only_its_session(editor, config, upstream):
    async with (
        mcp_on_http(config.parent) as http,
        mcp_on_http(config.parent, "--sse") as sse,
    ):
        for kind, url in ((schema.HttpMcpServer, f"{http}/mcp"), (schema.SseMcpServer, f"{sse}/sse")):
            session = await editor.new_session(kind(name="web", url=url, headers=[]))
            await session.prompt(script(Call("add", a=2, b=3), Say("{result}")))
            assert session.said() == "5"
        missing = schema.McpServerStdio(name="missing", command=str(config.parent / "nothing"), args=[], env=[])
        assert await (await editor.new_session(missing)).prompt(elsewhere := script(Say("ok"))) == "end_turn"
        assert "add" not in upstream.requests_for(elsewhere)[0].tools
        assert "'missing' is down" in editor.log


async def test_after_the_editor_leaves_another_process_and_a_daemon_go_on(
    editor, neighbour, other_client, config, upstream
):
    first = script(Call("find_order", order_id=7), Say("It shipped.", "Let me see"))
    async with start_editor(config) as leaving:
        finished, waiting = await leaving.new_session(), await leaving.new_session()
        running = await leaving.new_session(schema.McpServerStdio(**EDITORS_SERVER))
        await finished.prompt(first)
        await finished.prompt("thanks")
        turns = [
            waiting.start(script(Call("refund", order_id=201), Say("{result}"))),
            running.start(script(Call("hang", line="hanging"))),
        ]
        await waiting.question()
        await async_wait_until(lambda: "hanging" in ledger(config.parent))
        (child,) = psutil.Process(leaving.process.pid).children(recursive=True)
        assert await leaving.leave() == 0
        await asyncio.gather(*turns, return_exceptions=True)
    assert not child.is_running()
    statuses = [await status_of(other_client, session) for session in (finished, waiting, running)]
    assert statuses == ["completed", "waiting", "cancelled"]

    seen = len(editor.received)
    session = await editor.load_session(finished.id)
    replayed = session.updates(received=editor.before_last_response()[seen:])
    assert [kind for kind, _ in groupby(update["sessionUpdate"] for update in replayed)] == [
        *("user_message_chunk", "tool_call", "tool_call_update", "agent_thought_chunk", "agent_message_chunk"),
        *("user_message_chunk", "agent_message_chunk", "session_info_update"),
    ]
    await session.prompt(third := script(Say("Anything else?")))
    assert "order 7 has shipped" in map(text_of, upstream.requests_for(third)[0].messages)

    assert (await editor.load_session(running.id)).calls()["hang"]["status"] == "failed"

    session = await editor.load_session(waiting.id)
    question = await session.question()
    assert "session/request_permission" not in [m.get("method") for m in editor.before_last_response()[seen:]]
    assert session.updates("tool_call", received=editor.before_last_response())
    question.answer("allow_once")
    await async_wait_until(lambda: session.said() == "refunded order 201")
    assert ledger(config.parent).count("refund 201") == 1

    async with openai.AsyncOpenAI(base_url=f"{neighbour.url}/v1", api_key="none") as client:
        reply = await client.chat.completions.create(
            model="desk",
            messages=[{"role": "user", "content": (fourth := script(Say("Goodbye.")))}],
            extra_headers={"X-Session-Id": finished.id},
        )
    assert reply.choices[0].message.content == "Goodbye."
    assert {first, "It shipped.", "Anything else?"} <= {*map(text_of, upstream.requests_for(fourth)[0].messages)}


async def test_an_approval_is_answered_through_a_daemon_and_the_editor_sees_the_turn_finish(editor, session, neighbour):
    turn = session.start(script(Call("refund", order_id=200), Say("{result}")))
    question = await session.question()
    async with httpx2.AsyncClient(base_url=f"{neighbour.url}/api/v1", trust_env=False, timeout=60) as rest:
        listed = (await rest.get("/approvals")).json()["items"]
        (approval,) = [item for item in listed if item["arguments"] == {"order_id": 200}]
        (await rest.post(f"/approvals/{approval['id']}/approve")).raise_for_status()
    assert await turn == "end_turn"
    assert (session.said(), question.reply.cancelled()) == ("refunded order 200", True)
    assert ledger(editor.folder).count("refund 200") == 1


@pytest.mark.soak
async def test_after_a_kill_during_a_tool_the_session_loads_and_takes_the_next_prompt(tmp_path):
    config = write_manifest(tmp_path, MANIFEST)  # its own, or a daemon would end the run before the session is loaded
    async with start_editor(config) as editor:
        session = await editor.new_session()
        turn = session.start(script(Call("slow_async", key="killed")))
        await async_wait_until(lambda: ledger(config.parent))
        editor.process.kill()
        with pytest.raises(ConnectionError):
            await turn
    async with start_editor(config) as editor:
        session = await editor.load_session(session.id)
        assert await session.prompt("again") == "end_turn"
        assert session.said().endswith("desk says: again")
        assert "The turn failed" in session.said()
        assert session.calls()["slow_async"]["status"] == "failed"
    assert ledger(config.parent) == ["started killed"]
