"""What is stored of each model request, and who may read it."""

import base64
import json

import pytest
from sqlalchemy import select

from agentpool import AgentPool
from agentpool.messages import Message
from agentpool.requests import Caller, RunOptions, RunRequest
from agentpool.store import schema
from tests.accounts.clients import Shop, postgres_in_soak
from tests.store.conftest import new_store
from tests.support.daemon import async_wait_until, write_manifest
from tests.support.provider import Provider, broken, refusal, said
from tests.support.strict_provider import APIS, PNG, StrictApi, model_for
from tests.support.upstream import Call, Hold, Say, script

__all__ = ["new_store"]

SECRET = "very-secret-key-0123456789"
PRICE = {"input": 1000, "output": 2000}
AUTH = {
    "api_keys": [
        {"key": "boss-key", "user": "boss", "roles": ["admin"]},
        {"key": "ann-key", "user": "ann"},
        {"key": "bob-key", "user": "bob"},
    ]
}
GUARDS = "def censor(reply, context):\n    return 'censored'\n\ndef count(reply, context):\n    return 1234\n"


@pytest.fixture
async def open_shop(tmp_path, upstream):
    pools = []

    async def start(db="memory", **desk):
        model = {"identifier": "openai:desk", "base_url": upstream.url, "api_key": SECRET, "price": PRICE}
        tools = ["shop.find_order", {"import_path": "shop.refund", "requires_confirmation": True}]
        agents = {"desk": {"model": model, "system_prompt": "Be brief.", "tools": tools, **desk}}
        teams = {"pair": {"mode": "parallel", "members": ["desk", "echo"]}}
        manifest = {"server": {"auth": AUTH, "drain_timeout": 0}, "agents": agents | {"echo": {"model": model}}}
        config = write_manifest(tmp_path, json.dumps({**manifest, "teams": teams}), {"guards.py": GUARDS})
        pools.append(await AgentPool(config, db=db).__aenter__())
        return Shop(pools[-1])

    yield start
    for pool in pools:
        await pool.__aexit__(None, None, None)


async def model_spans(client, run):
    spans = (await client.get(f"/runs/{run['run_id']}/timeline"))["spans"]
    return [span for span in spans if span["kind"] == "model"]


async def requests_of(shop, run):
    spans = await model_spans(shop.boss, run)
    return [await shop.boss.get(f"/runs/{run['run_id']}/requests/{span['request_id']}") for span in spans]


def contents(items):
    return [item["content"] for item in items]


async def stored(shop):
    """The bodies of all requests, and of all contents."""
    tables = (schema.model_requests, schema.request_contents)
    return await shop.pool.service._database.read(lambda db: [db.scalars(select(t.c.body)).all() for t in tables])


@postgres_in_soak
async def test_a_request_holds_all_that_was_sent_and_goes_with_its_session(open_shop, upstream, new_store):
    model = {"identifier": "openai:desk", "base_url": upstream.url, "api_key": SECRET, "temperature": 0.5}
    model |= {"extra_headers": {"x-team": "hush-hush"}, "extra_body": {"top_k": 3}}
    versions = {"default": "terse", "versions": {"terse": f"Be terse. The key is {SECRET}."}}
    shop = await open_shop(new_store().url, model=model, prompt_versions=versions)
    session = (await shop.ann.invoke("First words"))["session_id"]
    prompt = script(Call("refund", order_id=7), Say("Done."))
    uploads = [("image/png", PNG, "cup.png"), ("text/plain", b"Ann's notes", "notes.txt")]
    files = [
        {"media_type": kind, "data": base64.b64encode(data).decode(), "name": name} for kind, data, name in uploads
    ]
    run = await shop.ann.invoke(prompt, 202, session_id=session, files=files)
    await shop.ann.post(f"/approvals/{run['approvals'][0]['id']}/approve", arguments={"order_id": 8})
    [first, *_] = await shop.ann.items(f"/sessions/{session}/messages")
    await shop.ann.invoke("An edit changes no earlier request", session_id=session, replace_from=first["id"])

    asked, answered = await requests_of(shop, run)
    assert (asked["system_prompt"], asked["prompt_version"]) == ("Be terse. The key is [redacted].", "terse")
    offered = [tool["function"] for tool in upstream.requests_for(prompt)[0].body["tools"]]
    assert [(t["name"], t["description"]) for t in asked["tools"]] == [(t["name"], t["description"]) for t in offered]
    assert asked["settings"].items() >= {"temperature": 0.5, "extra_body": {"top_k": 3}}.items()
    *texts, picture, notes = asked["input"]
    assert contents(texts) == ["First words", "desk says: First words", prompt]
    assert (picture["name"], picture["content"]) == ("cup.png", {"media_type": "image/png", "size": len(PNG)})
    assert "Ann's notes" in notes["content"]
    assert [(item["name"], item["content"]) for item in asked["output"]] == [("refund", {"order_id": 7})]
    assert (contents(answered["input"])[-1], contents(answered["output"])) == ("refunded order 8", ["Done."])
    assert "missing" not in [item["type"] for item in answered["input"]]
    everything = str(await stored(shop))
    assert (SECRET in everything, "hush-hush" in everything) == (False, False)

    path = f"/runs/{run['run_id']}/requests/{asked['id']}"
    await shop.ann.get(path, 403)
    await shop.bob.get(path, 404)
    await shop.boss.get(f"/runs/{run['run_id']}/requests/req_unknown", 404)
    assert "Be terse" not in str(await model_spans(shop.ann, run))

    await shop.ann.delete(f"/sessions/{session}")
    requests, kept = await stored(shop)
    assert (requests, len(kept)) == ([], 2)  # the agent's own prompt and tools
    assert "Ann" not in str(kept)


async def test_history_is_not_copied_and_a_prompt_is_stored_once_for_all_sessions(open_shop):
    shop = await open_shop()
    await shop.bob.invoke("Hello")
    history = [Message(("user", "assistant")[n % 2], Message.user(f"Line {n}").parts) for n in range(301)]
    request = RunRequest(node="desk", messages=tuple(history), caller=Caller("ann"), session="long", resent=True)
    await shop.pool.service.runs.submit(request)
    for _ in range(3):
        run = await shop.ann.invoke("More", session_id="long")
    [last] = await requests_of(shop, run)
    assert contents(last["input"])[:302] == [*(message.text for message in history), "desk says: Line 300"]
    requests, kept = await stored(shop)
    assert (len(requests), len(kept)) == (5, 2 + 301 // 64)
    assert max(map(len, requests)) < 1500
    assert not any(text in str([requests, kept]) for text in ("Line", "Hello", "More"))


async def test_what_only_the_model_was_shown_is_kept_until_the_session_is_cleared(open_shop):
    shop = await open_shop()
    options = RunOptions(instructions="Ann's own rule.", context="Ann's open page")
    request = RunRequest(
        node="desk", messages=(Message.user("Hi"),), caller=Caller("ann"), session="s", options=options
    )
    submitted = await shop.pool.service.runs.submit(request)
    waiting = await shop.ann.invoke("And the team?", agent="pair", session_id="s")
    [asked] = await requests_of(shop, {"run_id": submitted.id})
    assert (asked["system_prompt"], contents(asked["input"])) == (
        "Be brief.\n\nAnn's own rule.",
        ["Ann's open page", "Hi"],
    )
    members = await requests_of(shop, waiting)
    assert sorted(member["agent"] for member in members) == ["desk", "echo"]
    assert [contents(member["input"]) for member in members] == [["Hi", "desk says: Hi", "And the team?"]] * 2
    await shop.ann.delete("/sessions/s/messages")
    assert "Ann" not in str(await stored(shop))


@pytest.mark.sample(size=2)
@pytest.mark.parametrize("api", APIS)
async def test_each_attempt_has_its_error_tokens_and_cost_on_every_api(open_shop, api):
    answers = [refusal(503, "out of tea", retry_after_ms="1"), [("call", ['{"order_id": 7}'])], [("text", ["Sent."])]]
    with Provider(StrictApi(api, tool="find_order", answers=answers)) as provider:
        retry = {"retry": {"attempts": 2, "initial_delay": 0.001}}
        shop = await open_shop(model=model_for(api, provider.url, price=PRICE, resilience=retry))
        run = await shop.ann.invoke("Where is order 7?")
    spans = await model_spans(shop.ann, run)
    assert [(span["attempt"], span["status"]) for span in spans] == [(1, "failed"), (2, "completed"), (1, "completed")]
    assert "(HTTP 503): out of tea" in spans[0]["error"]["message"]
    used = [tuple(span["usage"][name] for name in ("input_tokens", "output_tokens", "cost")) for span in spans]
    assert used == [(0, 0, 0), (10, 5, 0.02), (10, 5, 0.02)]
    assert run["usage"]["cost"] == 0.04
    last = (await requests_of(shop, run))[-1]
    assert contents(last["input"]) == ["Where is order 7?", {"order_id": 7}, "order 7 has shipped"]


async def test_a_broken_and_a_stopped_attempt_keep_their_partial_text(open_shop, upstream):
    with Provider(broken("half an"), said("whole")) as provider:
        retry = {"retry": {"attempts": 2, "initial_delay": 0.001}}
        shop = await open_shop(model=model_for("chat", provider.url, price=PRICE, resilience=retry))
        failed, completed = await model_spans(shop.ann, run := await shop.ann.invoke("Hello"))
    assert (failed["status"], failed["output"]["text"], completed["output"]["text"]) == ("failed", "half an", "whole")
    assert [request["is_estimate"] for request in await requests_of(shop, run)] == [True, False]
    [charged] = await shop.ann.items("/usage")
    assert (
        run["usage"]["cost"] == pytest.approx(charged["cost"]) == failed["usage"]["cost"] + completed["usage"]["cost"]
    )
    assert (failed["usage"]["cost"] > 0, run["usage"]["requests"]) == (True, 2)

    hold = Hold("one two three four")
    run = await shop.ann.invoke(script(hold), 202, agent="echo", wait=False)
    async for batch in shop.pool.service.runs.follow(await shop.pool.service.runs.get(Caller("ann"), run["run_id"])):
        if "four" in str(batch):
            break
    await shop.ann.post(f"/runs/{run['run_id']}/cancel")
    [stopped] = await model_spans(shop.ann, run)
    assert (await shop.ann.get(f"/runs/{run['run_id']}"))["usage"] == stopped["usage"]
    assert (stopped["status"], stopped["output"]["text"]) == ("cancelled", "one two three four")
    await async_wait_until(lambda: upstream.hung_up(hold))


@postgres_in_soak
async def test_runs_are_found_by_their_input_or_their_answer(open_shop, new_store):
    with Provider(said('Grüner "Tee"\0 \\u0000'), said("Coffee")) as provider:
        shop = await open_shop(new_store().url, model=model_for("chat", provider.url))
        first = await shop.ann.invoke("What is there?")
        second = await shop.ann.invoke("What else?", session_id=first["session_id"])
    expected = {"what": [second, first], 'GRÜNER "tee"': [first], "coff": [second], "desk": [], '":': []}
    for phrase, runs in expected.items():
        assert [run["run_id"] for run in await shop.ann.items("/runs", q=phrase)] == [run["run_id"] for run in runs]
    assert await shop.bob.items("/runs", q="coffee") == []


@postgres_in_soak
async def test_a_search_reads_an_answer_that_is_a_number(open_shop, new_store):
    shop = await open_shop(new_store().url, middleware=[{"after": "guards.count"}])
    run = await shop.ann.invoke("How many?")
    await shop.ann.invoke("Grüße", session_id=run["session_id"])
    assert [len(await shop.ann.items("/runs", q=phrase)) for phrase in ("1234", "GRÜ")] == [2, 1]


async def test_text_that_middleware_withheld_is_not_stored(open_shop):
    shop = await open_shop(middleware=[{"after": "guards.censor"}])
    run = await shop.ann.invoke(script(Say("Unfit words")))
    [request] = await requests_of(shop, run)
    assert (run["output"], [item["type"] for item in request["output"]]) == ("censored", ["missing"])
    assert "Unfit" not in str([await stored(shop), await model_spans(shop.ann, run)])
