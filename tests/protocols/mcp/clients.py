"""The manifest of these tests, and the clients that call it."""

import uuid
from contextlib import asynccontextmanager

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp_types import ElicitResult

from tests.support import shop
from tests.support.daemon import DEADLINE
from tests.support.upstream import Call, Calls, Say, script

MANIFEST = """
model_variants:
  house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: unused}
server: {drain_timeout: 0, max_body_size: 6000000, allowed_hosts: [pool.test]}
responses:
  Tree:
    response_schema: {type: import, import_path: shapes.Tree}
agents:
  desk:
    description: Answers about orders.
    model: house
    tools: [shop.find_order, shop.noisy, {type: question}, {import_path: shop.refund, requires_confirmation: true}]
  botanist: {model: house, output_type: Tree}
teams:
  relay: {mode: sequential, members: [desk]}
"""
FILES = {
    "shapes.py": """
        from pydantic import BaseModel

        class Tree(BaseModel):
            name: str
            branches: list["Tree"]
    """
}
TREE = {"name": "oak", "branches": [{"name": "twig", "branches": []}]}
HEADERS = {"accept": "application/json, text/event-stream"}
INITIALIZE = {
    "jsonrpc": "2.0",
    "id": 0,
    "method": "initialize",
    "params": {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}},
}


@asynccontextmanager
async def connect(daemon, mode, elicit=None, headers=None):
    async with httpx2.AsyncClient(headers=headers, timeout=DEADLINE) as http:
        transport = streamable_http_client(f"{daemon.url}/mcp", http_client=http)
        async with Client(transport, mode=mode, elicitation_callback=elicit) as client:
            yield client


def decide(decision, **more):
    return ElicitResult(action="accept", content={"decision": decision, **more})


class User:
    """An elicitation callback that gives these replies in turn."""

    def __init__(self, *replies):
        self.asked = []
        self._replies = iter(replies)

    async def __call__(self, context, params):
        self.asked.append(params.message)
        return next(self._replies)


def new_order():
    return uuid.uuid4().int % 10**9


def refunding(*orders):
    return {"prompt": script(Calls(*(Call("refund", order_id=order) for order in orders)), Say("{results}"))}


def times_refunded(folder, order):
    return shop.ledger(folder).count(f"refund {order}")


def text_of(result):
    return "\n".join(block.text for block in result.content)


def tool_call(arguments):
    return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "desk", "arguments": arguments}}
