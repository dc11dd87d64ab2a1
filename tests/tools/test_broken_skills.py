from agentpool import AgentPool
from tests.support.daemon import write_manifest
from tests.support.tool_calls import result_of
from tests.support.upstream import Call

MANIFEST = """
agents:
  desk:
    model: {identifier: "openai:alpha", base_url: "${UPSTREAM_URL}"}
    tools: [{type: skills}]
"""


async def test_the_model_is_told_of_a_skill_that_cannot_be_loaded(tmp_path, upstream):
    config = write_manifest(tmp_path, MANIFEST, {"skills/refunds/SKILL.md": "Always check the receipt."})
    async with AgentPool(config, db="memory") as pool:
        result = await result_of(pool, Call("skill", name="refunds"))
    (tool,) = upstream.requests[-1].body["tools"]
    assert tool["function"]["description"].endswith("cannot be loaded; tell the user if the task needs one: refunds")
    assert result.outcome == "failed" and "must begin with a `description:`" in result.content
