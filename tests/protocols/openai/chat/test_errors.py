import http.client
import json
from contextlib import closing

import openai
import pytest

from tests.protocols.openai.chat.chat import WEATHER, Chat, frames_of, unique, user
from tests.support import shop
from tests.support.daemon import wait_until
from tests.support.upstream import Call, Cut, Die, ErrorChunk, Hold, HttpError, Say, script


def post(daemon, body, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", daemon.port)
    connection.request("POST", "/v1/chat/completions", body, headers or {})
    return closing(connection)


def part(kind, value):
    return {"messages": [user([{"type": kind, kind: value}])]}


def schema(definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": definition}}}


def having(field):
    return schema({"type": "object", "properties": {"a": field}})


PART, SCHEMA = "messages.0.content.0", "response_format.json_schema.schema"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"model": None}, "model"),
        ({"n": 2}, "n"),
        ({"temperature": 9}, "temperature"),
        ({"messages": []}, "messages"),
        ({"messages": [user(" ")]}, None),
        ({"messages": [{"role": "king", "content": "x"}]}, "messages.0.role"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages.0"),
        (part("text", None), PART),
        (part("image_url", {"url": "ftp://127.0.0.1/a.png"}), PART),
        (part("image_url", {"url": "data:image/png;base64,@@@"}), PART),
        (part("file", {"file_id": "file-1"}), PART),
        (part("file", {"file_data": "AAAA"}), PART),
        ({"tools": [WEATHER, WEATHER]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "refund"}}}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        (schema({"type": "array"}), SCHEMA),
        (schema({"$ref": 3}), SCHEMA),
        (having({"type": "nonsense"}), SCHEMA),
        (having({"$ref": "#/$defs/missing"}), SCHEMA),
    ],
)
def test_a_bad_request_is_refused_before_any_stream_and_names_its_field(client, fields, param):
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(model="desk", messages=[user("Hi")], stream=True, extra_body=fields)
    assert (raised.value.type, raised.value.param) == ("invalid_request_error", param)


def test_a_remote_reference_is_refused(chat, upstream):
    with pytest.raises(openai.BadRequestError, match="must point inside"):
        chat.say("Hi", **having({"$ref": f"{upstream.url}/schema.json"}))


@pytest.mark.parametrize("body", [b'{"model": ', b"[]", b"\xff", b""])
def test_malformed_json_is_a_400(daemon, client, body):
    with post(daemon, body) as connection:
        response = connection.getresponse()
        assert (response.status, json.load(response)["error"]["code"]) == (400, "invalid_request")
    assert Chat(client).say("Hi") == "desk says: Hi"


def test_an_unknown_model_is_a_404_that_lists_the_others(chat, client):
    for ask in (lambda: chat.say("Hi", model="dsek"), lambda: client.models.retrieve("a/b")):
        with pytest.raises(openai.NotFoundError, match="desk") as raised:
            ask()
        assert (raised.value.code, raised.value.param) == ("model_not_found", "model")
    assert chat.say("Hi") == "desk says: Hi"


def test_an_unknown_path_gets_openais_error_body(client):
    with pytest.raises(openai.NotFoundError) as raised:
        client.embeddings.create(model="desk", input="Hi")
    assert raised.value.code == "not_found"


def test_a_result_for_no_call_is_an_error(chat):
    with pytest.raises(openai.APIError, match="call_9"):
        chat.send(user("Hi"), {"role": "tool", "tool_call_id": "call_9", "content": "x"})


@pytest.mark.parametrize("fault", [Cut(), Die(), ErrorChunk(), HttpError(500), HttpError(429)])
def test_a_failed_run_is_an_error_that_is_not_retried_and_the_next_turn_works(chat, daemon, upstream, fault):
    chat.session, line = unique(), unique()
    with pytest.raises(openai.APIError) as raised:
        chat.say(script(Call("record", line=line), fault))
    assert raised.value.code.startswith("model_")
    assert shop.ledger(daemon.folder).count(line) == 1
    if not chat.streamed:
        assert raised.value.response.headers["x-session-id"].startswith("ses_")
        assert raised.value.response.request.headers["x-stainless-retry-count"] == "0"
    assert chat.say(prompt := unique()) == f"desk says: {prompt}"
    assert "half an" not in str(upstream.requests_for(prompt)[0].messages)


def test_an_upstream_that_is_down_is_named(chat):
    with pytest.raises(openai.APIError, match="cannot be reached") as raised:
        chat.say("Hi", model="offline")
    assert raised.value.code == "model_unavailable"
    assert chat.say("Hi") == "desk says: Hi"


def test_a_stream_that_fails_ends_on_the_error_without_a_finish_reason(client):
    *chunks, last = frames_of(client, script(Cut()))
    assert last["error"]["code"] == "model_misbehaved"
    assert not any(item["choices"][0]["finish_reason"] for item in chunks)


def test_a_client_that_leaves_cancels_its_run(daemon, upstream, streamed):
    hold = Hold()
    with post(daemon, json.dumps({"model": "desk", "messages": [user(script(hold))], "stream": streamed})):
        wait_until(lambda: upstream.is_holding(hold))
    wait_until(lambda: upstream.hung_up(hold))


def test_a_session_goes_on_after_its_client_left_during_a_tool(daemon, chat):
    chat.session = key = unique()
    messages = [user(script(Call("slow_async", key=key), Say("never")))]
    body = json.dumps({"model": "desk", "messages": messages, "stream": chat.streamed})
    with post(daemon, body, {"X-Session-Id": key}):
        wait_until(lambda: f"started {key}" in shop.ledger(daemon.folder))
    assert chat.say("Hi") == "desk says: Hi"
    assert f"finished {key}" not in shop.ledger(daemon.folder)
