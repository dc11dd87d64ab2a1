"""What the scenario suite does not cover: blocks, the client's tools, errors, and the list of models."""

import base64
import json

import anthropic
import httpx2
import pytest

from agentpool import AgentPool
from agentpool_server import create_app
from tests.manual.examples import examples, execute
from tests.protocols.anthropic.conftest import KEY
from tests.support.upstream import Call, Calls, ErrorChunk, HttpError, Say, script, text_of

pytestmark = pytest.mark.slow

LOCATE = {"name": "locate", "description": "Find a thing.", "input_schema": {"type": "object"}}
PIXEL = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(b"\x89PNG\r\n\x1a\n").decode()}


def user(*content):
    return {"role": "user", "content": [{"type": "text", "text": c} if isinstance(c, str) else c for c in content]}


def reply(message):
    return {"role": "assistant", "content": message.content}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    async def ask(*messages, **fields):
        fields = {"model": "desk", "max_tokens": 500, "messages": messages, **fields}
        if request.param == "whole":
            return await client.messages.create(**fields)
        async with client.messages.stream(**fields) as stream:
            return await stream.get_final_message()

    return ask


async def test_thinking_is_sent_only_when_asked_for_and_the_agents_calls_never(ask):
    steps = Calls(Call("find_order", order_id=7), reasoning="Hm."), Say("{result}")
    plain = await ask(user(script(*steps)))
    assert [(block.type, block.text) for block in plain.content] == [("text", "order 7 has shipped")]
    assert (plain.stop_reason, plain.usage.input_tokens > 0, plain.usage.output_tokens > 0) == ("end_turn", True, True)
    thinking, text = (await ask(user(script(*steps)), thinking={"type": "enabled", "budget_tokens": 1024})).content
    assert (thinking.thinking, bool(thinking.signature), text.text) == ("Hm.", True, "order 7 has shipped")


async def test_a_reply_that_is_cut_short_says_so(ask):
    assert (await ask(user(script(Say("Half", finish_reason="length"))))).stop_reason == "max_tokens"


async def test_instructions_settings_images_and_documents_reach_the_model(ask, upstream):
    note = {
        "type": "document",
        "title": "note.txt",
        "source": {"type": "text", "media_type": "text/plain", "data": "Tea"},
    }
    said = user(prompt := script(), {"type": "image", "source": PIXEL}, note)
    late = {"role": "system", "content": "Be kind."}
    await ask(said, late, system=[{"type": "text", "text": "Be brief."}], stop_sequences=["END"], extra_body={"new": 1})
    [request] = upstream.requests_for(prompt)
    system, sent = request.messages
    assert text_of(system).split("\n\n") == ["You run the desk.", "Be brief.", "Be kind."]
    assert (PIXEL["data"] in json.dumps(sent), "Tea" in text_of(sent), request.body["stop"]) == (True, True, ["END"])


@pytest.mark.parametrize("has_session", [False, True])
async def test_the_client_runs_its_own_tools(ask, upstream, has_session):
    prompt = script(Call("find_order", order_id=1), Calls(Call("locate", a="é"), Call("locate", a=2)), Say("Found."))
    options = {"tools": [LOCATE], "extra_headers": {"X-Session-Id": prompt[:19]} if has_session else {}}
    first = await ask(user(prompt), **options)
    assert (first.stop_reason, [block.input for block in first.content]) == ("tool_use", [{"a": "é"}, {"a": 2}])
    one, other = ({"type": "tool_result", "tool_use_id": block.id} for block in first.content)
    results = user(one | {"content": "Oslo"}, other | {"content": [{"type": "text", "text": "Lost"}], "is_error": True})
    assert (await ask(user(prompt), reply(first), results, **options)).content[0].text == "Found."
    seen = [text_of(message) for message in upstream.requests_for(prompt)[-1].messages if message["role"] == "tool"]
    assert (seen[:2], "Lost" in seen[2]) == (["order 1 has shipped", "Oslo"], True)


async def test_an_approval_needs_no_session_and_its_reply_may_come_with_context(ask):
    said = user(script(Call("refund", order_id=7), Say("{result}")))
    asked = await ask(said)
    assert 'refund with {"order_id": 7}' in asked.content[0].text
    done = await ask(said, reply(asked), user("<system-reminder>It is Monday.</system-reminder>", "approve"))
    assert done.content[0].text == "refunded order 7"


async def test_a_changed_history_replaces_the_turn(ask, upstream):
    one, two, three = script(), script(), script()
    session = {"extra_headers": {"X-Claude-Code-Session-Id": one[:19]}}
    first = await ask(user(one), **session)
    await ask(user(one), reply(first), user(two), **session)
    await ask(user(one), reply(first), user(three), **session)
    await ask(user(last := script()), **session)
    assert [text_of(m) for m in upstream.requests_for(last)[-1].messages if m["role"] == "user"] == [one, three, last]


@pytest.mark.parametrize("fault", [HttpError(400), ErrorChunk("half an")], ids=["refused", "broken"])
async def test_a_failed_run_is_an_error_and_the_sdk_does_not_run_it_again(ask, client, fault):
    with pytest.raises(anthropic.APIStatusError) as raised:
        await ask(user(prompt := script(fault)), extra_headers={"X-Session-Id": prompt[:19]})
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "api_error")
    runs = await client.get("/api/v1/runs", cast_to=httpx2.Response, options={"params": {"session_id": prompt[:19]}})
    assert [run["status"] for run in runs.json()["items"]] == ["failed"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [user("Hi"), {"role": "assistant", "content": "A prefill"}]}, "nothing to answer"),
        ({"messages": [user({"type": "image", "source": PIXEL | {"data": "?"}})]}, "base64"),
        ({"messages": [user({"type": "document", "source": {"type": "file", "file_id": "f"}})]}, "no uploads"),
        ({"messages": [user({"type": "tool_result", "tool_use_id": "none"})]}, "No call"),
        ({"messages": [user({"type": "text"})]}, "needs the field text"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": [LOCATE], "tool_choice": {"type": "tool", "name": "other"}}, "other is not one"),
    ],
)
async def test_a_malformed_request_is_refused_with_the_reason(client, fields, words):
    with pytest.raises(anthropic.BadRequestError, match=words) as raised:
        await client.messages.create(**{"model": "desk", "max_tokens": 5, "messages": [user("Hi")], **fields})
    assert raised.value.body["error"]["type"] == "invalid_request_error"


async def test_a_conversation_goes_on_after_a_refused_block(ask):
    refused = user("Look", {"type": "image", "source": PIXEL | {"data": "?"}})
    assert "Never mind" in (await ask(refused, user("Never mind"))).content[0].text


async def test_tokens_are_counted_without_a_run(client, upstream):
    async def count(text, **fields):
        return (await client.messages.count_tokens(model="desk", messages=[user(text)], **fields)).input_tokens

    prompt = script()
    assert 0 < await count(prompt) < await count(prompt, tools=[LOCATE]) < await count(prompt + " word" * 100)
    assert upstream.requests_for(prompt) == []
    without_prompt_and_tools = await client.messages.count_tokens(model="clerk", messages=[user(prompt)])
    assert await count(prompt) > without_prompt_and_tools.input_tokens + 50


async def test_models_are_listed_page_by_page_when_this_protocol_is_served_without_openais(client, daemon):
    assert [model.id async for model in client.models.list(limit=1)] == ["desk", "clerk"]
    assert (await client.models.retrieve("clerk")).display_name == "clerk"
    async with httpx2.AsyncClient(base_url=daemon.url) as http:
        assert (await http.get("/v1/models", headers={"x-api-key": KEY})).json()["first_id"] == "desk"
    with pytest.raises(anthropic.NotFoundError):
        await client.models.retrieve("nobody")


@pytest.mark.parametrize("protocols", [["openai", "anthropic"], ["anthropic", "openai"]])
async def test_beside_openais_api_each_client_gets_its_own_shapes(daemon, protocols, monkeypatch, upstream):
    monkeypatch.setenv("ANN_KEY", KEY)
    monkeypatch.setenv("UPSTREAM_URL", upstream.url)
    async with AgentPool(daemon.config, db="memory") as pool:
        transport = httpx2.ASGITransport(create_app(pool, protocols=protocols))
        async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as http:
            key, version = {"x-api-key": KEY}, {"anthropic-version": "2023-06-01"}
            assert (await http.get("/v1/models", headers=key)).json()["object"] == "list"
            assert (await http.get("/v1/models", headers=key | version)).json()["data"][0]["type"] == "model"
            assert (await http.get("/v1/models")).json()["error"]["code"] == "invalid_api_key"
            for refusal in await http.get("/v1/models", headers=version), await http.post("/v1/messages"):
                assert (refusal.json()["type"], refusal.json()["error"]["type"]) == ("error", "authentication_error")


async def test_the_manuals_example_runs(daemon, capsys):
    [code] = examples("anthropic", "python")
    await execute(code.replace("http://127.0.0.1:8000", daemon.url).replace("unused", KEY))
    assert "desk says: Where is order 7?" in capsys.readouterr().out
