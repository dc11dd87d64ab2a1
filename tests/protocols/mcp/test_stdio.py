import asyncio
import json
import subprocess

import pytest
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client

from tests.protocols.mcp.clients import FILES, INITIALIZE, MANIFEST, User, decide, new_order, refunding, tool_call
from tests.support.daemon import AGENTPOOL, DEADLINE, async_wait_until, child_env, wait_until, write_manifest
from tests.support.upstream import Call, Hold, Say, script

pytestmark = pytest.mark.slow


@pytest.fixture
def arguments(tmp_path):
    return ["serve", str(write_manifest(tmp_path, MANIFEST, FILES)), "--protocol", "mcp", "--log-level", "debug"]


@pytest.mark.parametrize("mode", [pytest.param("legacy", marks=pytest.mark.soak), "auto"], ids=["handshake", "2026"])
async def test_a_client_gets_approvals_progress_and_cancellation(arguments, tmp_path, upstream, mode):
    server, said = StdioServerParameters(command=AGENTPOOL, args=arguments, env=child_env()), []

    async def on_progress(progress, total, message):
        said.append(message or "")

    with (tmp_path / "log").open("w") as log:
        async with Client(stdio_client(server, log), mode=mode, elicitation_callback=User(decide("approve"))) as client:
            assert client.protocol_version == {"legacy": "2025-11-25", "auto": "2026-07-28"}[mode]
            result = await client.call_tool("desk", refunding(order := new_order()))
            assert result.structured_content["output"] == f"refunded order {order}"
            prompt = script(hold := Hold())
            call = asyncio.create_task(client.call_tool("desk", {"prompt": prompt}, progress_callback=on_progress))
            await async_wait_until(lambda: "".join(said) == hold.text)
            call.cancel()
            await async_wait_until(lambda: upstream.hung_up(hold))
    assert "Traceback" not in (tmp_path / "log").read_text()


@pytest.mark.soak
@pytest.mark.parametrize("ending", [pytest.param("end of input", marks=pytest.mark.soak), "signal"])
def test_stdout_is_only_protocol_from_start_to_exit(arguments, tmp_path, upstream, ending):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": child_env(), "encoding": "utf-8"}
    with (tmp_path / "log").open("w") as log, subprocess.Popen([AGENTPOOL, *arguments], stderr=log, **pipes) as server:

        def send(message):
            print(json.dumps(message), file=server.stdin, flush=True)

        def ask(message):
            send(message)
            return json.loads(server.stdout.readline())

        try:
            assert ask(INITIALIZE)["result"]["serverInfo"]["name"] == "agentpool"
            send({"jsonrpc": "2.0", "method": "notifications/initialized"})
            refused = ask(tool_call({"prompt": "x" * 7_000_000}))
            assert refused["id"] == 1 and "max_body_size" in refused["error"]["message"]
            noisy = ask(tool_call({"prompt": script(Call("noisy"), Say("{result} é"))}))
            assert noisy["result"]["structuredContent"]["output"] == "made some noise é"
            send(tool_call({"prompt": script(hold := Hold())}))
            wait_until(lambda: upstream.is_holding(hold))
            server.terminate() if ending == "signal" else server.stdin.close()
            assert server.wait(DEADLINE) == 0
        finally:
            server.kill()
        assert all(json.loads(line)["jsonrpc"] == "2.0" for line in server.stdout)
    logged = (tmp_path / "log").read_text()
    assert "noise from a tool" in logged
    assert "Traceback" not in logged and "Leaving without" not in logged
