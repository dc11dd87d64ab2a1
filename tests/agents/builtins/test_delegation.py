"""The tools `delegate` and `list_agents`."""

import pytest

from agentpool import Caller
from tests.support.daemon import write_manifest
from tests.support.runs import LOCAL
from tests.support.tool_calls import results_of
from tests.support.upstream import Call

MANIFEST = """
model_variants:
  house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: very-secret-key}
agents:
  desk:
    model: house
    tools: [{type: subagent, agents: [echo]}, {type: agent_cli, agents: [lead]}, {type: subagent, enabled: false}]
  lead: {model: house, description: Knows everyone., tools: [{type: agent_management}]}
  echo: {model: scripted}
  unlisted: {model: scripted}
"""


@pytest.fixture
def config(tmp_path):
    return write_manifest(tmp_path, MANIFEST)


async def test_an_agent_lists_and_runs_only_the_nodes_that_it_may_use(pool):
    listed, ran = await results_of(pool, Call("list_agents"), Call("delegate", agent="unlisted", prompt="hi"))
    assert (listed.content, ran.outcome) == ("echo\nlead: Knows everyone.", "failed")
    limited = Caller("guest", agents=("lead", "echo"))
    calls = Call("list_agents"), Call("delegate", agent="echo", prompt="hi")
    listed, ran = await results_of(pool, *calls, node="lead", caller=limited)
    assert (listed.content, ran.outcome, "hi" in ran.content) == ("echo", "success", True)
    assert "list_agents" not in [entry.name for entry in await pool.service.tool_catalogue(LOCAL)]
