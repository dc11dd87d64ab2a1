import base64
import json

import httpx2
import pytest
from pydantic import BaseModel

from tests.protocols.openai.chat.chat import WEATHER, WITH_USAGE, Chat, frames_of, unique, user
from tests.support import shop
from tests.support.upstream import Call, Calls, Output, Raw, Say, chunk, script

DATA = base64.b64encode(b"some bytes").decode()


def test_every_node_is_a_model(client):
    assert {"desk", "clerk", "boss"} <= {model.id for model in client.models.list()}
    assert client.models.retrieve("desk").description == "Answers customers."


def test_a_reply_has_text_reasoning_and_usage(chat):
    message = chat.send(user(script(Say("It has shipped.", reasoning="Let me see."))), extra_body={"novel": [1]})
    assert (message.content, message.reasoning_content) == ("It has shipped.", "Let me see.")
    assert (chat.last.model, chat.last.choices[0].finish_reason, chat.last.usage.total_tokens) == ("desk", "stop", 15)


def test_a_stream_has_one_role_one_finish_reason_then_usage_then_the_marker(client):
    prompt = script(Calls(Call("find_order", order_id=7), text="Looking."), Say("{result}"))
    *chunks, usage, done = frames_of(client, prompt, stream_options=WITH_USAGE)
    choices = [item["choices"][0] for item in chunks]
    assert [choice["delta"].get("role") for choice in choices] == ["assistant"] + [None] * (len(choices) - 1)
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + ["stop"]
    assert all(choice["delta"].keys() == {"content"} and choice["delta"]["content"] for choice in choices[1:-1])
    assert (usage["choices"], usage["usage"]["total_tokens"], done) == ([], 30, "[DONE]")
    assert not any("usage" in item for item in frames_of(client, prompt)[:-1])


def test_the_agents_own_tools_run_unseen_and_its_messages_are_paragraphs(chat):
    steps = Calls(Call("find_order", order_id=7), text="Looking."), Call("add", a=2, b=3), Say("Sum: {result}")
    message = chat.send(user(script(*steps)), tools=[WEATHER])
    assert message.content.startswith("Looking.\n\nSum: ")
    assert "5" in message.content
    assert (message.tool_calls, chat.last.choices[0].finish_reason) == (None, "stop")


def test_text_arrives_while_a_tool_is_still_running(client, daemon):
    key = unique()
    prompt = script(Calls(Call("slow_async", key=key), text="Wait."), Say("Done."))
    with client.chat.completions.stream(model="desk", messages=[user(prompt)]) as stream:
        next(event for event in stream if event.type == "content.delta" and event.delta)
        shop.release(daemon.folder, key)
        assert stream.get_final_completion().choices[0].message.content == "Wait.\n\nDone."


@pytest.mark.parametrize("in_session", [False, True])
def test_the_clients_tools_go_to_the_client_and_their_results_to_the_model(chat, in_session):
    chat.session = unique() if in_session else None
    prompt = script(Calls(Call("weather", city="Oslo"), Call("weather", city="서울")), Say("{results}"))
    calls = chat.send(user(prompt), tools=[WEATHER]).tool_calls
    assert [json.loads(call.function.arguments)["city"] for call in calls] == ["Oslo", "서울"]
    assert chat.last.choices[0].finish_reason == "tool_calls"
    results = [{"role": "tool", "tool_call_id": call.id, "content": f"{n} degrees"} for n, call in enumerate(calls)]
    assert chat.send(*results, tools=[WEATHER]).content == "0 degrees | 1 degrees"


@pytest.mark.parametrize(
    ("choice", "offered", "forced"),
    [
        ("none", False, False),
        ("auto", True, False),
        ("required", True, True),
        ({"type": "function", "function": {"name": "weather"}}, True, True),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}}, False, False),
    ],
)
def test_tool_choice_applies_to_the_clients_tools(client, upstream, choice, offered, forced):
    Chat(client).say(prompt := script(Call("weather") if forced else Say("ok")), tools=[WEATHER], tool_choice=choice)
    [request] = upstream.requests_for(prompt)
    assert ("weather" in request.tools, request.body.get("tool_choice", "auto") != "auto") == (offered, forced)


def test_system_and_developer_messages_follow_the_agents_prompt_once(client, upstream):
    chat = Chat(client)
    chat.send({"role": "system", "content": "In French."}, {"role": "developer", "content": "No lists."}, user("Hi"))
    chat.say(prompt := unique())
    [request] = upstream.requests_for(prompt)
    assert [message["role"] for message in request.messages] == ["system", "user", "assistant", "user"]
    assert request.messages[0]["content"] == "Be brief.\n\nIn French.\n\nNo lists."


def test_images_audio_and_files_reach_the_model(client, upstream):
    parts = [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{DATA}"}},
        {"type": "image_url", "image_url": {"url": f"{upstream.url}/picture"}},
        {"type": "input_audio", "input_audio": {"data": DATA, "format": "mp3"}},
    ]
    document = {"type": "file", "file": {"file_data": DATA, "filename": "terms.pdf"}}
    Chat(client).say([{"type": "text", "text": (prompt := unique())}, *parts, document])
    _, *sent, file = upstream.requests_for(prompt)[0].messages[-1]["content"]
    assert sent == parts
    assert file["file"]["file_data"] == f"data:application/pdf;base64,{DATA}"


def test_sampling_settings_reach_the_model(client, upstream):
    settings = {"temperature": 0, "top_p": 0.5, "seed": 3, "presence_penalty": 1, "frequency_penalty": -1}
    Chat(client).say(prompt := unique(), **settings, stop="END", max_completion_tokens=9, n=1)
    body = upstream.requests_for(prompt)[0].body
    assert {name: body[name] for name in settings} == settings
    assert (body["stop"], body.get("max_tokens") or body["max_completion_tokens"]) == (["END"], 9)


def test_an_answer_that_hit_the_token_limit_says_so(chat):
    assert chat.say(script(Say("It has", finish_reason="length"))) == "It has"
    assert chat.last.choices[0].finish_reason == "length"


def test_a_schema_is_enforced_and_only_the_valid_answer_is_sent(client):
    class Item(BaseModel):
        count: int

    class Order(BaseModel):
        item: Item

    messages = [user(script(Output({"item": {"count": "many"}}), Output({"item": {"count": 2}})))]
    options = {"model": "desk", "messages": messages, "response_format": Order}
    assert client.chat.completions.parse(**options).choices[0].message.parsed.item.count == 2
    with client.chat.completions.stream(**options) as stream:
        assert stream.get_final_completion().choices[0].message.parsed.item.count == 2


def test_json_mode_gives_an_object(chat):
    assert json.loads(chat.say(script(Output({"a": [1]})), response_format={"type": "json_object"})) == {"a": [1]}


def test_text_in_any_script_arrives_whole_without_the_upstreams_noise(chat):
    text = '한국어 😀\u2028"x"\\\n'
    pieces = [piece for letter in text for piece in (chunk(content=letter), ": ping\n\n")]
    assert chat.say(script(Raw(*pieces, chunk("stop")))) == text


def test_a_subagents_text_is_shown_as_reasoning(chat, upstream):
    chat.model = "boss"
    task = script(Call("find_order", order_id=7), Say("Found it."))
    message = chat.send(user(script(Call("delegate", agent="clerk", prompt=task), Say("Clerk: {result}"))))
    assert (message.content, message.tool_calls) == ("Clerk: Found it.", None)
    assert message.reasoning_content == "[clerk] calls find_order\n\n[clerk] Found it."
    assert chat.last.usage.total_tokens == 60


def test_a_teams_members_are_reasoning_and_its_final_answer_is_the_reply(chat):
    chat.model = "pair"
    message = chat.send(user("Hi"))
    assert message.content.startswith("desk says: ")
    assert message.content.count("desk says") == 1
    assert message.reasoning_content.startswith("[clerk] clerk says: Hi")


def test_a_call_id_that_the_upstream_reuses_is_distinct_for_the_client(chat):
    chat.session = unique()
    prompt = script(*(Call("weather", call_id="same", city=city) for city in "ABC"), Say("{result}"))
    message, ids = chat.send(user(prompt), tools=[WEATHER]), []
    while message.tool_calls:
        ids.append(message.tool_calls[0].id)
        message = chat.send({"role": "tool", "tool_call_id": ids[-1], "content": f"day {len(ids)}"}, tools=[WEATHER])
    assert (len(set(ids)), message.content) == (3, "day 3")


def test_a_nul_and_half_a_surrogate_pair_fail_nothing(daemon):
    body = json.dumps({"model": "desk", "messages": [user("a\0b\ud83d 😀 \\ud83d")]})
    response = httpx2.post(f"{daemon.url}/v1/chat/completions", content=body, timeout=60)
    assert response.json()["choices"][0]["message"]["content"] == "desk says: a\0b\ufffd 😀 \\ud83d"


@pytest.mark.soak
def test_a_silent_tool_is_bridged_by_comments_and_no_frame_has_an_id(client, daemon):
    key, lines = unique(), []
    messages = [user(script(Call("slow_async", key=key), Say("Done.")))]
    with client.chat.completions.with_streaming_response.create(model="desk", messages=messages, stream=True) as reply:
        for line in filter(None, reply.iter_lines()):
            lines.append(line)
            if line.startswith(":"):
                shop.release(daemon.folder, key)
    assert (reply.headers["x-accel-buffering"], lines[-1]) == ("no", "data: [DONE]")
    assert {line.partition(":")[0] for line in lines} == {"data", ""}
