"""A stream or WebSocket ends when its credential does, on every protocol, also while it is silent."""

import asyncio
import json
import os
import signal
import time
from contextlib import AsyncExitStack

import httpx2
import pytest
from websockets.asyncio.client import connect

from tests.security.team import JWT_SECRET, MCP_HEADERS, MCP_HELLO, rpc, starts
from tests.security.test_authentication import token
from tests.support.daemon import DEADLINE, async_wait_until
from tests.support.upstream import Hold, script

KEY = "ann-key-0123456789"
CUSTOM = """
from pathlib import Path
from agentpool import Caller

def who(credential, request):
    return None if credential != "from-the-function" or Path(__file__).with_name("revoked").exists() else Caller("ann")
"""


def manifest(*keys, **jwt):
    auth = {
        "api_keys": [{"key": key, "user": "ann"} for key in keys],
        "jwt": {"secret": JWT_SECRET, "issuer": "us", "audience": "agentpool", **jwt},
        "custom": "signin.who",
    }
    desk = {"model": {"identifier": "openai:desk", "base_url": "${UPSTREAM_URL}"}}
    return json.dumps({"agents": {"desk": desk}, "server": {"auth": auth, "drain_timeout": 0}})


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon(manifest(KEY), files={"signin.py": CUSTOM})


def reload(daemon, text):
    daemon.config.write_text(text)
    os.kill(daemon.pid, signal.SIGHUP)


async def open_streams(daemon, credential, stack):
    """By name, a task that reads a stream to its end. Each run's model holds its answer back."""
    headers = {"authorization": f"Bearer {credential}"}
    http = await stack.enter_async_context(httpx2.AsyncClient(base_url=daemon.url, headers=headers, timeout=DEADLINE))
    held = script(Hold())
    posts = {
        name: starts("desk", held)[name] for name in ("chat", "responses", "anthropic", "vercel", "agui", "a2a-stream")
    }
    requests = {
        name: http.build_request("POST", path, json=body | {"stream": True} if "model" in body else body)
        for name, (path, body) in posts.items()
    }
    requests["a2a-stream"].headers["a2a-version"] = "1.0"
    requests["rest"] = http.build_request("POST", "/api/v1/agents/desk/invoke/stream", json={"input": held})
    requests["inbox"] = http.build_request("GET", "/api/v1/interrupts/events")
    requests["opencode"] = http.build_request("GET", "/opencode/event")
    hello = await http.post("/mcp", json=rpc("initialize", **MCP_HELLO), headers=MCP_HEADERS)
    session = {**MCP_HEADERS, "mcp-session-id": hello.headers["mcp-session-id"]}
    call = rpc("tools/call", name="desk", arguments={"prompt": held}, _meta={"progressToken": 1})
    requests["mcp"] = http.build_request("POST", "/mcp", json=call, headers=session)
    hello = await http.post("/acp", json=rpc("initialize", protocolVersion=1))
    session = {"accept": "text/event-stream", "acp-connection-id": hello.headers["acp-connection-id"]}
    requests["acp"] = http.build_request("GET", "/acp", headers=session)
    responses = await asyncio.gather(*(http.send(request, stream=True) for request in requests.values()))
    streams = {}
    for name, response in zip(requests, responses, strict=True):
        assert response.headers["content-type"].startswith("text/event-stream"), (name, await response.aread())
        streams[name] = asyncio.create_task(response.aread())
    socket = await stack.enter_async_context(
        connect(f"ws://127.0.0.1:{daemon.port}/acp", subprotocols=["bearer", credential], proxy=None)
    )

    async def close_code():
        await socket.wait_closed()
        return socket.close_code

    return streams | {"websocket": asyncio.create_task(close_code())}


async def assert_all_end(streams):
    _, still_open = await asyncio.wait(streams.values(), timeout=DEADLINE)
    assert [name for name, task in streams.items() if task in still_open] == []
    assert streams["websocket"].result() == 1008
    for name in ("chat", "responses", "anthropic", "vercel", "agui", "rest"):
        assert b"The credential has expired" in streams[name].result(), name


@pytest.mark.slow
async def test_every_stream_ends_when_its_token_expires(daemon):
    async with AsyncExitStack() as stack:
        lasting = await open_streams(daemon, token(), stack)
        expiry = int(time.time()) + 12
        await assert_all_end(await open_streams(daemon, token(exp=expiry), stack))
        assert time.time() >= expiry
        assert [name for name, task in lasting.items() if not task.cancel()] == []


async def test_every_stream_ends_when_the_custom_function_refuses(daemon):
    async with AsyncExitStack() as stack:
        streams = await open_streams(daemon, "from-the-function", stack)
        (daemon.folder / "revoked").touch()
        await assert_all_end(streams)


async def test_every_stream_ends_when_its_key_is_removed(daemon):
    async with AsyncExitStack() as stack:
        streams = await open_streams(daemon, KEY, stack)
        reload(daemon, manifest())
        await assert_all_end(streams)


async def test_naming_a_claim_in_a_reload_ends_the_streams_of_tokens_without_it(daemon):
    async with AsyncExitStack() as stack:
        streams = await open_streams(daemon, token(), stack)
        reload(daemon, manifest(claims={"workspace": "workspace"}))
        await assert_all_end(streams)


async def test_a_connection_without_a_credential_ends_when_auth_is_first_added(start_daemon):
    daemon = start_daemon("agents: {desk: {model: scripted}}", "--protocol", "acp", files={"signin.py": CUSTOM})
    async with connect(f"ws://127.0.0.1:{daemon.port}/acp", proxy=None) as socket:
        reload(daemon, manifest(KEY))
        assert await async_wait_until(lambda: socket.close_code) == 1008
