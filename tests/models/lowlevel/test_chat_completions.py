"""Ways in which OpenAI-compatible servers differ from OpenAI."""

import pytest
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelRequest, ModelResponse, SystemPromptPart, TextPart

from tests.support.shop import find_order
from tests.support.upstream import Call, Calls, Raw, Say, chunk, script

BOTH = "order 1 has shipped | order 2 has shipped"


def call(arguments, name="find_order", **fields):
    return chunk(tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}, **fields}])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"index": 0, "id": "a"}, {"index": 0, "id": "b"}),
        ({"id": "a"}, {"id": "b"}),
        ({"index": 0}, {"index": 0}),
        ({"index": 0, "id": "a"}, {"index": 1, "id": "a"}),
    ],
)
async def test_two_calls_stay_apart_whatever_their_index_and_id(ask, first, second):
    calls = Raw(call('{"order_id": 1}', **first), call('{"order_id": 2}', **second), chunk("tool_calls"))
    assert (await ask(script(calls, Say("{results}")), tools=[find_order])).output == BOTH


async def test_interleaved_arguments_reach_their_own_calls(ask):
    starts = [call('{"order_id"', index=index, id=f"c{index}") for index in (0, 1)]
    ends = [call(f": {index + 1}}}", name=None, index=index) for index in (0, 1)]
    prompt = script(Raw(*starts, *ends, chunk("tool_calls")), Say("{results}"))
    assert (await ask(prompt, tools=[find_order])).output == BOTH


async def test_one_call_id_may_be_used_in_every_round(ask, upstream):
    prompt = script(*(Call("find_order", call_id="same", order_id=number) for number in (1, 2, 3)), Say("done"))
    result = await ask(prompt, tools=[find_order])
    results = [request.results for request in upstream.requests_for(prompt)[1:]]
    assert results == [[f"order {number} has shipped"] for number in (1, 2, 3)]
    assert (await ask("next", history=result.all_messages())).output == "alpha says: next"


async def test_noise_between_chunks_changes_neither_the_answer_nor_its_usage(ask):
    noise = [
        ": a comment\n\n",
        "data: : keep-alive\n\n",
        "event: ping\n\n",
        'data: {"type": "ping"}\n\n',
        {**chunk(role=""), "usage": {"prompt_tokens": 10}},
    ]
    result = await ask(script(Raw(*noise, chunk(content="whole "), *noise, chunk(content="answer"), chunk("stop"))))
    assert result.output == "whole answer"
    assert (result.usage.input_tokens, result.usage.output_tokens) == (10, 5)


async def test_reasoning_and_signatures_go_back_unchanged_even_after_storage(ask, upstream):
    signature = {"google": {"thought_signature": "opaque"}}
    signed = call('{"order_id": 1}', index=0, id="a", extra_content=signature)
    prompt = script(Raw(chunk(reasoning_content="let me look"), signed, chunk("tool_calls")), Say("done"))
    result = await ask(prompt, tools=[find_order])
    later = script(Say("again"))
    await ask(later, history=ModelMessagesTypeAdapter.validate_json(result.all_messages_json()), tools=[find_order])
    assert result.output == "done"
    for request in (upstream.requests_for(prompt)[1], upstream.requests_for(later)[0]):
        sent = request.messages[1]
        assert (sent["reasoning_content"], sent["tool_calls"][0]["extra_content"]) == ("let me look", signature)
        assert not sent.get("content")


async def test_the_upstream_gets_one_system_message_and_gets_it_first(ask, upstream):
    history = [
        ModelRequest([SystemPromptPart("From the client.")]),
        ModelRequest.user_text_prompt("hi"),
        ModelResponse([TextPart("hello")]),
        ModelRequest([SystemPromptPart("A later one.")]),
    ]
    prompt = script(Say("ok"))
    await ask(prompt, history=history, instructions="From the manifest.")
    first, *rest = upstream.requests_for(prompt)[0].messages
    assert first["role"] == "system"
    assert "From the client." in first["content"] and "From the manifest." in first["content"]
    assert {message["role"] for message in rest} == {"user", "assistant"}
    assert "A later one." in str(rest)


async def test_arguments_that_were_cut_off_are_explained_and_replayed_as_json(ask):
    prompt = script(Calls(Call("find_order", '{"order_id": "1'), text="Looking."), Say("{result}"))
    output = (await ask(prompt, tools=[find_order])).output
    assert "JSON" in output
    assert "has shipped" not in output
