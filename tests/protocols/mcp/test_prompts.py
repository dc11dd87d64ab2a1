"""Nodes as prompts, and what a call's stream may hold in the stateless protocol."""

import json

import httpx2
import pytest
from mcp import MCPError

from tests.protocols.mcp.clients import HEADERS, connect, new_order, refunding
from tests.support.daemon import DEADLINE


async def test_each_node_is_a_prompt_that_calls_its_tool(daemon, mode):
    async with connect(daemon, mode) as client:
        assert [prompt.name for prompt in (await client.list_prompts()).prompts] == ["desk", "botanist", "relay"]
        [message] = (await client.get_prompt("desk", {"prompt": "Where is order 7?"})).messages
        assert message.content.text.startswith("Call the tool desk") and "Where is order 7?" in message.content.text
        for name, arguments in [("desk", {}), ("nobody", {"prompt": "Hello"})]:
            with pytest.raises(MCPError):
                await client.get_prompt(name, arguments)


def test_a_stateless_call_that_asks_for_an_approval_sends_no_request_and_no_log(daemon):
    meta = {"protocolVersion": "2026-07-28", "clientCapabilities": {"elicitation": {}}}
    params = {"name": "desk", "arguments": refunding(new_order())}
    params["_meta"] = {f"io.modelcontextprotocol/{key}": value for key, value in meta.items()}
    headers = HEADERS | {"mcp-protocol-version": "2026-07-28", "mcp-method": "tools/call", "mcp-name": "desk"}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    lines = httpx2.post(f"{daemon.url}/mcp", json=body, headers=headers, timeout=DEADLINE).text.splitlines()
    [frame] = [json.loads(line.removeprefix("data:")) for line in lines if line.startswith(("data:", "{"))]
    assert frame["result"]["resultType"] == "input_required"
