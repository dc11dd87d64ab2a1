from contextlib import AsyncExitStack
from textwrap import dedent

import pytest

from agentpool import AgentPool
from tests.support.daemon import write_manifest

AGENTS = """
_model: &model {base_url: "${UPSTREAM_URL}", api_key: very-secret-key}
_tools: &tools [{import_path: shop.refund, requires_confirmation: true}, {import_path: shop.refund, name: pay}]
server: {drain_timeout: 0}
responses:
  Verdict: {response_schema: {type: inline, fields: {ok: {type: bool}, notes: {type: str}}}}
agents:
  alpha: {model: {<<: *model, identifier: "openai:alpha"}, tools: *tools}
  beta: {model: {<<: *model, identifier: "openai:beta"}, tools: *tools}
  gamma: {model: {<<: *model, identifier: "openai:gamma"}, tools: *tools}
  critic: {model: {<<: *model, identifier: "openai:critic"}, output_type: Verdict}
"""


@pytest.fixture
def write(tmp_path):
    """Writes a manifest of the agents above, more `agents` by name, the given sections, and `code` as `own.py`."""

    def write(sections="", code="", **agents):
        lines = [
            f'  {name}: {{model: {{<<: *model, identifier: "openai:{name}"}}, {keys}}}\n'
            for name, keys in agents.items()
        ]
        return write_manifest(tmp_path, AGENTS + "".join(lines) + dedent(sections), {"own.py": code})

    return write


@pytest.fixture
async def start(write):
    async with AsyncExitStack() as stack:

        async def start(*args, **agents):
            return await stack.enter_async_context(AgentPool(write(*args, **agents)))

        yield start
