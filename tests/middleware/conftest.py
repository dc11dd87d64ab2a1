from contextlib import AsyncExitStack

import pytest

from agentpool import AgentPool
from tests.support.daemon import write_manifest

BASE = """
server: {drain_timeout: 0}
responses:
  Verdict: {response_schema: {type: inline, fields: {ok: {type: bool}}}}
x-desk: &desk
  model: {identifier: "openai:m", base_url: "${UPSTREAM_URL}"}
  tools: [shop.find_order, shop.broken, shop.slow_async, {import_path: shop.refund, requires_confirmation: true}]
"""

HOOKS = """
from dataclasses import dataclass

from pydantic_ai import FunctionToolset
from pydantic_ai.capabilities import AbstractCapability

import shop
from agentpool import Refused

class Tag:
    def __init__(self, name="tag"):
        self.name = name

    def before(self, message, context):
        shop._record(f"before {self.name}")
        return f"{message.text} <{self.name}"

    async def after(self, reply, context):
        shop._record(f"after {self.name}")
        return f"{reply.text} {self.name}>"

def redact(message, context):
    return message.text.replace("hunter2", "***")

def guard(message, context):
    if "forbidden" in message.text:
        raise Refused("That is not allowed here.")

def crash(message, context):
    raise ValueError(message.text)

def apologise(error, context):
    return f"Sorry ({error.failure.code})."

def overrule(reply, context):
    return {"ok": not reply.content.ok}

def note(notice):
    shop._record(f"{type(notice).__name__} {notice.node}")

@dataclass
class Payments(AbstractCapability):
    motto: str = ""

    def get_instructions(self):
        return self.motto

    def get_toolset(self):
        tools = FunctionToolset()
        tools.add_function(shop.refund, name="pay")
        return tools
"""


@pytest.fixture
def write(tmp_path):
    return lambda text: write_manifest(tmp_path, BASE + text, {"hooks.py": HOOKS})


@pytest.fixture
async def start(write):
    """Starts a pool from the rest of a manifest, after `prepare` has had it."""
    async with AsyncExitStack() as stack:

        async def start(text, prepare=lambda _: None):
            prepare(pool := AgentPool(write(text)))
            return await stack.enter_async_context(pool)

        yield start
