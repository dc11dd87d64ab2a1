import asyncio
import re
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

from tests.protocols.mcp.clients import (
    FILES,
    HEADERS,
    INITIALIZE,
    MANIFEST,
    User,
    connect,
    decide,
    new_order,
    refunding,
    text_of,
    times_refunded,
    tool_call,
)
from tests.support.daemon import DEADLINE, wait_until
from tests.support.upstream import Hold, script


def post(daemon, body, **headers):
    return httpx2.post(f"{daemon.url}/mcp", json=body, headers=HEADERS | headers, timeout=DEADLINE)


def shake_hands(daemon):
    session = {"mcp-session-id": post(daemon, INITIALIZE).headers["mcp-session-id"]}
    post(daemon, {"jsonrpc": "2.0", "method": "notifications/initialized"}, **session).raise_for_status()
    return session


def test_a_handshake_client_that_disconnects_cancels_its_run(daemon, upstream):
    call, headers = tool_call({"prompt": script(hold := Hold())}), HEADERS | shake_hands(daemon)
    with httpx2.stream("POST", f"{daemon.url}/mcp", json=call, headers=headers, timeout=DEADLINE):
        wait_until(lambda: upstream.is_holding(hold))
    assert wait_until(lambda: upstream.hung_up(hold))


def test_the_manifest_decides_which_hosts_and_origins_are_served(daemon):
    assert post(daemon, INITIALIZE, host="pool.test", origin="http://pool.test").status_code == 200
    for refused in (post(daemon, INITIALIZE, host="other.test"), post(daemon, INITIALIZE, origin="http://other.test")):
        assert (refused.status_code, refused.json()["error"]["code"]) == (403, -32600)


def test_the_manifest_decides_how_large_a_body_may_be(daemon):
    assert post(daemon, INITIALIZE | {"padding": "x" * 5_000_000}).status_code == 200
    chunked = httpx2.post(f"{daemon.url}/mcp", content=iter([b" " * 6_000_001]), headers=HEADERS, timeout=DEADLINE)
    assert chunked.status_code == 413
    assert "6 MB" in chunked.json()["error"]["message"]


@pytest.mark.soak
async def test_a_request_state_survives_a_restart_but_a_handshake_session_does_not(start_daemon):
    daemon, order = start_daemon(MANIFEST, "--protocol", "mcp", files=FILES), new_order()
    session, arguments = shake_hands(daemon), refunding(order)
    async with connect(daemon, "auto", User()) as client:
        asked = await client.session.call_tool("desk", arguments, allow_input_required=True)
    asking = asyncio.Event()

    async def never_answer(context, params):
        asking.set()
        await asyncio.Future()

    async with connect(daemon, "legacy", never_answer) as client:
        call = asyncio.create_task(client.call_tool("desk", refunding(new_order())))
        await asyncio.wait_for(asking.wait(), DEADLINE)
        await asyncio.to_thread(daemon.restart)
        assert (await call).is_error
    assert post(daemon, tool_call({"prompt": "hi"}), **session).status_code == 404
    async with connect(daemon, "auto") as client:
        answers = dict.fromkeys(asked.input_requests, decide("approve"))
        for _ in range(2):  # a client that lost the result sends the same again
            result = await client.session.call_tool(
                "desk", arguments, input_responses=answers, request_state=asked.request_state
            )
            assert result.structured_content["output"] == f"refunded order {order}"
        where = text_of(await client.call_tool("desk", refunding(new_order())))
    assert times_refunded(daemon.folder, order) == 1
    assert "agentpool approvals approve" in where and "REST" not in where


@pytest.mark.soak
def test_the_manuals_example_runs(daemon):
    page = (Path(__file__).parents[3] / "docs/clients/mcp.md").read_text(encoding="utf-8")
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1].replace("http://127.0.0.1:8000", daemon.url)
    done = subprocess.run([sys.executable, "-c", example], capture_output=True, encoding="utf-8", timeout=DEADLINE)
    assert (done.stdout, done.stderr) == ("desk says: Where is order 7?\ndesk says: Refund order 7\n", "")
