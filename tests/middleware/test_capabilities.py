import pytest

from agentpool import AnswerNeeded
from tests.support import shop
from tests.support.upstream import Call, Say, script, text_of

MANIFEST = """
agents:
  desk:
    <<: *desk
    capabilities: [{type: hooks.Payments, args: {motto: Pay promptly.}}]
  careful: {<<: *desk, capabilities: [hooks.Payments], requires_tool_confirmation: always}
  thinker:
    model: {identifier: "openai:gpt-6.1-sol", base_url: "${UPSTREAM_URL}"}
    capabilities: [{type: Thinking, args: {effort: high}}]
"""


async def test_a_capability_brings_instructions_and_tools(start, upstream):
    pool = await start(MANIFEST)
    prompt = script(Call("pay", order_id=3), Say("{result}"))
    assert (await pool["desk"].run(prompt)).content == "refunded order 3"
    assert "Pay promptly." in text_of(upstream.requests_for(prompt)[0].messages[0])


async def test_a_built_in_pydantic_ai_capability_can_be_named(start, upstream):
    pool = await start(MANIFEST)
    await pool["thinker"].run(prompt := script(Say("ok")))
    assert upstream.requests_for(prompt)[0].body["reasoning_effort"] == "high"


async def test_an_agent_that_always_asks_does_so_for_a_capabilitys_tools(start, tmp_path):
    pool = await start(MANIFEST)
    with pytest.raises(AnswerNeeded) as waiting:
        await pool["careful"].run(script(Call("pay", order_id=3), Say("{result}")))
    assert shop.ledger(tmp_path) == []
    assert (await pool.approve(waiting.value.interrupts[0].id)).content == "refunded order 3"
    assert shop.ledger(tmp_path) == ["refund 3"]
