import base64
import json

import openai
import pytest
from pydantic import BaseModel

from tests.protocols.openai.chat.chat import unique, user
from tests.protocols.openai.responses.client import WEATHER, of_type, reasoning_of, resent, seen
from tests.support.upstream import Call, Calls, Cut, HttpError, Output, Say, script

PIXELS = f"data:image/png;base64,{base64.b64encode(b'pixels').decode()}"


def test_a_stream_has_the_events_that_the_helpers_need_in_their_order(client):
    events = list(client.responses.create(model="desk", input=script(Say("Yes", reasoning="So")), stream=True))
    assert [event.type.removeprefix("response.") for event in events] == [
        *("created", "in_progress"),
        *("output_item.added", "reasoning_summary_part.added", "reasoning_summary_text.delta"),
        *("reasoning_summary_text.done", "reasoning_summary_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done"),
        "completed",
    ]
    assert events[-1].response.output == [event.item for event in events if event.type.endswith("item.done")]


def test_instructions_settings_and_metadata_take_effect_and_unknown_fields_do_not(respond, client, upstream):
    prompt = unique()
    sent = [{"type": "message", "role": "developer", "content": "Rhyme."}, user(prompt)]
    options = {"temperature": 0.5, "max_output_tokens": 99, "metadata": {"ticket": "7"}, "extra_body": {"novel": 1}}
    response = respond(sent, instructions="Be kind.", tools=[{"type": "web_search"}], include=[], **options)
    [request] = upstream.requests_for(prompt)
    assert seen(upstream, prompt) == ["Be kind.\n\nRhyme.", prompt]
    assert (request.body["temperature"], request.body["max_tokens"]) == (0.5, 99)
    stored = client.responses.retrieve(response.id)
    assert (stored.metadata, stored.temperature, stored.usage) == ({"ticket": "7"}, 0.5, response.usage)
    assert [item.id for item in stored.output] == [item.id for item in response.output]
    items = client.responses.input_items.list(response.id, limit=1)
    assert [(item.role, item.content[0].text) for item in items] == [("user", prompt), ("developer", "Rhyme.")]


def test_images_and_files_reach_the_model(client, upstream):
    prompt, document = unique(), base64.b64encode(b"%PDF-1.4").decode()
    parts = [
        {"type": "input_text", "text": prompt},
        {"type": "input_image", "image_url": PIXELS},
        {"type": "input_file", "filename": "a.pdf", "file_data": document},
    ]
    response = client.responses.create(model="desk", input=[user(parts)])
    sent = json.dumps(upstream.requests_for(prompt)[0].messages)
    assert PIXELS in sent
    assert document in sent
    [item] = client.responses.input_items.list(response.id)
    assert [part.type for part in item.content] == [part["type"] for part in parts]


def test_a_text_format_gives_a_parsed_answer(client):
    class City(BaseModel):
        name: str

    response = client.responses.parse(model="desk", input=script(Output({"name": "Oslo"})), text_format=City)
    assert response.output_parsed == City(name="Oslo")


def test_own_tools_and_members_are_shown_only_as_reasoning(respond):
    alone = respond(script(Call("find_order", order_id=7), Say("{result}")))
    assert [item.type for item in alone.output] == ["reasoning", "message"]
    assert reasoning_of(alone) == ["[desk] calls find_order"]
    team = respond(script(clerk=[Call("find_order", order_id=7), Say("Found")]), "pair")
    assert [item.type for item in team.output] == ["reasoning", "message"]
    assert reasoning_of(team)[0].startswith("[clerk] calls find_order\n\n[clerk] Found")


@pytest.mark.parametrize("style", ["resent", "unstored", "previous", "conversation"])
def test_the_clients_functions_make_a_round_trip(respond, upstream, style):
    prompt = script(Calls(Call("weather", city="Oslo"), Call("weather", city="Rome"), text="Hm"), Say("{results}"))
    options = {"tools": [WEATHER], "store": style != "unstored"}
    if style == "conversation":
        options["conversation"] = {"id": unique()}
    first = respond(prompt, **options)
    outputs = [
        {"type": "function_call_output", "call_id": call.call_id, "output": json.loads(call.arguments)["city"]}
        for call in of_type(first, "function_call")
    ]
    if style == "previous":
        options["previous_response_id"] = first.id
    history = [user(prompt), *resent(first)] if style in ("resent", "unstored") else []
    assert respond([*history, *outputs], **options).output_text == "Oslo | Rome"
    assert seen(upstream, prompt) == [prompt, "Hm", "Oslo", "Rome"]


def test_a_tool_choice_is_passed_on_and_repeated(client, upstream):
    prompt, choice = script(Call("weather", city="Oslo")), {"type": "function", "name": "weather"}
    response = client.responses.create(model="desk", input=prompt, tools=[WEATHER], tool_choice=choice)
    assert response.tool_choice.model_dump() == choice
    assert upstream.requests_for(prompt)[0].body["tool_choice"] != "auto"


def test_an_answer_that_reached_the_token_limit_is_incomplete(respond):
    response = respond(script(Say("Once upon", finish_reason="length")))
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in response.output] == ["incomplete"]


def test_a_failed_stream_ends_with_an_error_in_both_shapes_and_is_stored_as_failed(client):
    with client.responses.with_streaming_response.create(model="desk", input=script(Cut()), stream=True) as raw:
        *_, error, failed = [json.loads(line[6:]) for line in raw.iter_lines() if line.startswith("data: ")]
    assert (error["type"], failed["type"]) == ("error", "response.failed")
    assert error["code"] == error["error"]["code"] == "model_misbehaved"
    stored = client.responses.retrieve(failed["response"]["id"])
    assert (stored.status, stored.error.message) == ("failed", error["message"])
    assert [item.status for item in stored.output] == ["incomplete"]


def test_the_sdk_does_not_repeat_a_failed_run(client, upstream):
    prompt = script(HttpError(400))
    with pytest.raises(openai.InternalServerError):
        client.responses.create(model="desk", input=prompt)
    assert len(upstream.requests_for(prompt)) == 1


def test_an_unstored_or_deleted_response_is_not_found(client):
    unstored = client.responses.create(model="desk", input="Hi", store=False)
    deleted = client.responses.create(model="desk", input="Hi")
    client.responses.delete(deleted.id)
    for response_id in (unstored.id, deleted.id, "resp_\0", "nonsense"):
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(response_id)
        with pytest.raises(openai.NotFoundError):
            client.responses.create(model="desk", input="Hi", previous_response_id=response_id)


@pytest.mark.parametrize("path", ["compact", "input_tokens"])
def test_an_endpoint_that_is_not_served_is_not_found(client, path):
    with pytest.raises(openai.NotFoundError):
        client.post(f"/responses/{path}", body={}, cast_to=object)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"model": None}, "model"),
        ({"input": []}, "nothing to answer"),
        ({"input": 7}, "input"),
        ({"input": [7]}, "input.0"),
        ({"input": [{"type": ["novel"]}]}, "input.0"),
        ({"input": [user([{"type": "input_image", "file_id": "f"}])]}, "no uploads"),
        ({"input": [user([{"type": "input_text"}])]}, "needs the field text"),
        ({"input": [{"type": "function_call_output", "call_id": "c", "output": "x"}]}, "No call"),
        ({"conversation": "a", "previous_response_id": "resp_1"}, "not both"),
        ({"conversation": {}}, "conversation"),
        ({"background": True, "store": False}, "must be stored"),
        ({"text": {"format": {"type": "json_schema"}}}, "needs the field schema"),
        ({"tools": [WEATHER, WEATHER]}, "Two tools"),
        ({"tool_choice": "required"}, "no tools"),
    ],
)
def test_a_bad_request_says_what_is_wrong(client, fields, said):
    with pytest.raises(openai.BadRequestError, match=said):
        client.post("/responses", body={"model": "desk", "input": "Hi", **fields}, cast_to=object)
