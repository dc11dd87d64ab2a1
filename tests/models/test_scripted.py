import json

import pytest
from pydantic_ai import PartDeltaEvent, StructuredDict, TextPartDelta

from agentpool.manifest import ScriptedModelConfig
from tests.support.shop import find_order

CONFIG = ScriptedModelConfig.model_validate(
    {
        "rules": [
            {
                "match": r"order (?P<id>\d+)",
                "reasoning": "I should look up {id}.",
                "call": [{"tool": "find_order", "arguments": {"order_id": "{id}"}}],
                "reply": "I found: {result}",
            },
            {"match": r"rate (?P<score>\d+)", "reply": {"score": "{score}", "notes": ["about {input}"]}},
            {"match": "^say", "reply": 'You wrote "{input}" and {"braces": {stay}}'},
        ]
    }
)


@pytest.mark.parametrize("stream", [True, False])
async def test_a_rule_reasons_calls_a_tool_and_replies_with_its_result(ask, stream):
    result = await ask("Where is ORDER 7?", CONFIG, stream=stream, tools=[find_order])
    assert result.output == "I found: order 7 has shipped"
    assert result.all_messages()[1].thinking == "I should look up 7."
    assert result.usage.input_tokens > 0 and result.usage.output_tokens > 0


async def test_each_turn_is_matched_afresh(ask):
    first = await ask("order 7", CONFIG, tools=[find_order])
    second = await ask("order 8", CONFIG, tools=[find_order], history=first.all_messages())
    assert second.output == "I found: order 8 has shipped"


async def test_with_no_matching_rule_it_echoes_word_by_word_and_says_what_it_is(ask):
    events = []
    output = (await ask("good morning", CONFIG, events=events)).output
    assert "scripted model" in output and output.endswith("good morning")
    deltas = [event.delta for event in events if isinstance(event, PartDeltaEvent)]
    assert deltas[-2:] == [TextPartDelta(" good"), TextPartDelta(" morning")]


async def test_only_known_placeholders_are_replaced_and_only_once(ask):
    assert (await ask("say {result}", CONFIG)).output == 'You wrote "say {result}" and {"braces": {stay}}'


async def test_a_map_is_structured_output_or_else_json_text(ask):
    schema = {"type": "object", "properties": {"score": {"type": "integer"}, "notes": {"type": "array"}}}
    result = await ask("rate 4", CONFIG, output_type=StructuredDict(schema, validate=True))
    assert result.output == {"score": 4, "notes": ["about rate 4"]}
    assert json.loads((await ask("rate 4", CONFIG)).output) == {"score": "4", "notes": ["about rate 4"]}
