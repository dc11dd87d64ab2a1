"""A tool that takes long, on every protocol at once, so that one wait or one restart serves them all."""

import asyncio
from contextlib import asynccontextmanager

import httpx2
import pytest

from tests.protocols.mcp.clients import INITIALIZE
from tests.scenarios.stage import DRIVERS, unique
from tests.support import shop
from tests.support.daemon import DEADLINE, async_wait_until
from tests.support.upstream import Call, script

pytestmark = pytest.mark.slow

MCP_2026 = {"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}}
STREAMS = "chat", "responses", "agui", "rest", "a2a-jsonrpc", "a2a-rest", "mcp-handshake", "mcp-2026", "acp", "opencode"
STREAMS += "anthropic", "vercel"


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": unique(), "method": method, "params": params}


@asynccontextmanager
async def open_stream(http, name, prompt):
    said, headers = {"id": "m", "role": "user", "content": prompt}, {}
    message = {"messageId": unique(), "role": "ROLE_USER", "parts": [{"text": prompt}]}
    call = {"name": "porter", "arguments": {"prompt": prompt}}
    path, body = {
        "chat": ("/v1/chat/completions", {"model": "porter", "messages": [said], "stream": True}),
        "responses": ("/v1/responses", {"model": "porter", "input": prompt, "stream": True}),
        "anthropic": ("/v1/messages", {"model": "porter", "messages": [said], "stream": True}),
        "vercel": ("/vercel/porter", {"message": {"role": "user", "parts": [{"type": "text", "text": prompt}]}}),
        "agui": ("/agui/porter", {"threadId": unique(), "runId": "r", "messages": [said]}),
        "rest": ("/api/v1/agents/porter/invoke/stream", {"input": prompt}),
        "a2a-jsonrpc": ("/a2a/porter", rpc("SendStreamingMessage", message=message)),
        "a2a-rest": ("/a2a/porter/rest/message:stream", {"message": message}),
        "mcp-handshake": ("/mcp", rpc("tools/call", **call)),
        "mcp-2026": ("/mcp", rpc("tools/call", **call, _meta=MCP_2026)),
        "acp": ("/acp", None),
        "opencode": ("/opencode/event", None),
    }[name]
    if name == "mcp-handshake":
        headers = {"mcp-session-id": (await http.post(path, json=INITIALIZE)).headers["mcp-session-id"]}
        await http.post(path, json={"jsonrpc": "2.0", "method": "notifications/initialized"}, headers=headers)
    elif name == "mcp-2026":
        headers = {"mcp-protocol-version": "2026-07-28", "mcp-method": "tools/call", "mcp-name": "porter"}
    elif name == "acp":
        greeted = await http.post(path, json=rpc("initialize", protocolVersion=1))
        headers = {"acp-connection-id": greeted.headers["acp-connection-id"]}
    async with http.stream("POST" if body else "GET", path, json=body, headers=headers) as response:
        yield response


@pytest.fixture(scope="module")
async def kept_alive(daemon):
    """For each stream, a finished task that gives its headers and the fields that came up to the first keep-alive."""

    async def listen(name):
        async with open_stream(http, name, script(Call("slow_async", key=key))) as response:
            fields = set()
            async for line in response.aiter_lines():
                if line.startswith(":") or "server.heartbeat" in line:
                    return response.headers, fields
                fields.add(line.partition(":")[0])
            pytest.fail(f"It ended with {response.status_code} and no keep-alive.")

    key, accept = unique(), {"accept": "application/json, text/event-stream"}
    async with httpx2.AsyncClient(base_url=daemon.url, timeout=DEADLINE, headers=accept) as http:
        tasks = {name: asyncio.create_task(listen(name)) for name in STREAMS}
        await asyncio.gather(*tasks.values(), return_exceptions=True)
    shop.release(daemon.folder, key)
    return tasks


@pytest.mark.parametrize("name", STREAMS)
async def test_a_quiet_stream_is_kept_alive_and_tells_proxies_not_to_buffer(kept_alive, name):
    headers, fields = kept_alive[name].result()
    assert (headers["content-type"].partition(";")[0], headers["x-accel-buffering"]) == ("text/event-stream", "no")
    assert "id" not in fields or name == "rest"  # some OpenAI SDKs crash on a comment after one


@pytest.fixture(scope="module")
async def killed(stage):
    """For each driver, a session whose tool was running at a crash. The tool's key is the session's alias."""
    sessions = {name: unique() for name in DRIVERS}
    turns = [
        asyncio.create_task((await stage.driver(name)).send("porter", script(Call("slow_async", key=alias)), alias))
        for name, alias in sessions.items()
    ]
    await async_wait_until(lambda: all(map(stage.has_started, sessions.values())))
    stage.daemon.kill()
    for turn in turns:
        turn.cancel()
    await asyncio.gather(*turns, return_exceptions=True)
    await stage.crash()
    return sessions


@pytest.mark.parametrize("name", DRIVERS)
@pytest.mark.soak
async def test_a_session_goes_on_after_a_crash_during_a_tool_which_is_not_repeated(killed, stage, name):
    outcome = await (await stage.driver(name)).send("porter", prompt := unique(), session := killed[name])
    assert (outcome.status, outcome.text.endswith(f"desk says: {prompt}")) == ("completed", True), outcome
    assert shop.ledger(stage.daemon.folder).count(f"started {session}") == 1
