"""Prompt versions, feedback and the context of runs, over HTTP and under the identity rules."""

import json
import uuid
from contextlib import ExitStack, closing
from types import SimpleNamespace

import httpx2
import pytest
from websockets.sync.client import connect

from tests.rest_api.client import Api
from tests.support.daemon import DEADLINE
from tests.support.upstream import Call, Hold, Say, script, text_of

MANIFEST = """
model_variants:
  house: {identifier: "openai:house", base_url: "${UPSTREAM_URL}", api_key: none, temperature: 1}
  other: {identifier: "openai:other", base_url: "${UPSTREAM_URL}", api_key: none, temperature: 1}
server:
  drain_timeout: 0
  auth:
    api_keys:
      - {key: key-of-boss-0123456789, user: boss, workspace: shop, roles: [admin]}
      - {key: key-of-ann-0123456789, user: ann, workspace: shop}
      - {key: key-of-bob-0123456789, user: bob, workspace: shop, agents: [line]}
      - {key: key-of-eve-0123456789, user: eve, workspace: elsewhere, roles: [admin]}
agents:
  desk:
    model: house
    system_prompt: Be kind.
    tools: [shop.find_order, {import_path: shop.refund, requires_confirmation: true}]
    prompt_versions:
      versions:
        brief: {system_prompt: Be brief., model: other, settings: {temperature: 0}}
teams:
  line: {mode: sequential, members: [desk]}
"""


class SignedIn(Api):
    def __init__(self, daemon, user):
        self.daemon, self.headers = daemon, {"authorization": f"Bearer key-of-{user}-0123456789"}
        self.http = httpx2.Client(base_url=f"{daemon.url}/api/v1", headers=self.headers, timeout=DEADLINE)
        self.document = self.http.get("/openapi.json").json()


@pytest.fixture(scope="module")
def users(start_module_daemon):
    daemon = start_module_daemon(MANIFEST)
    with ExitStack() as stack:
        names = ("boss", "ann", "bob", "eve")
        yield SimpleNamespace(**{name: stack.enter_context(closing(SignedIn(daemon, name))) for name in names})


def rpc(method, id=1, **params):
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


def chat(http, text):
    return http.post("/v1/chat/completions", json={"model": "desk", "messages": [{"role": "user", "content": text}]})


def responses(http, text):
    return http.post("/v1/responses", json={"model": "desk", "input": text})


def agui(http, text):
    body = {"threadId": text, "runId": "r", "messages": [{"id": "m", "role": "user", "content": text}]}
    return http.post("/agui/desk", json=body)


def a2a(http, text):
    message = {"messageId": text, "role": "ROLE_USER", "parts": [{"text": text}]}
    return http.post("/a2a/desk", json=rpc("SendMessage", message=message), headers={"a2a-version": "1.0"})


def mcp(http, text):
    headers = {"accept": "application/json, text/event-stream"}
    hello = rpc("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo={"name": "t", "version": "1"})
    headers["mcp-session-id"] = http.post("/mcp", json=hello, headers=headers).headers["mcp-session-id"]
    http.post("/mcp", json={"jsonrpc": "2.0", "method": "notifications/initialized"}, headers=headers)
    return http.post("/mcp", json=rpc("tools/call", 2, name="desk", arguments={"prompt": text}), headers=headers)


def opencode(http, text):
    session = http.post("/opencode/session", json={}).json()["id"]
    return http.post(f"/opencode/session/{session}/message", json={"parts": [{"type": "text", "text": text}]})


def acp(http, text):
    headers = {name: http.headers[name] for name in ("authorization", "x-prompt-version")}
    with connect(f"ws://127.0.0.1:{http.base_url.port}/acp", additional_headers=headers) as socket:

        def ask(method, id, **params):
            socket.send(json.dumps(rpc(method, id, **params)))
            while (message := json.loads(socket.recv(DEADLINE))).get("id") != id:
                pass
            return message["result"]

        ask("initialize", 1, protocolVersion=1)
        session = ask("session/new", 2, cwd=http.folder, mcpServers=[])["sessionId"]
        return ask("session/prompt", 3, sessionId=session, prompt=[{"type": "text", "text": text}])


def rest(http, text):
    return http.post("/api/v1/agents/desk/invoke", json={"input": text})


@pytest.mark.sample(size=3)
@pytest.mark.parametrize("send", [chat, responses, agui, a2a, mcp, opencode, acp, rest], ids=lambda f: f.__name__)
def test_every_protocol_takes_the_version_from_a_header(users, upstream, send):
    text, daemon = uuid.uuid4().hex, users.ann.daemon
    headers = {**users.ann.headers, "x-prompt-version": "brief"}
    with httpx2.Client(base_url=daemon.url, headers=headers, timeout=DEADLINE) as http:
        http.folder = str(daemon.folder)
        answer = send(http, text)
    assert upstream.requests_for(text), answer
    asked = upstream.requests_for(text)[0]
    assert (text_of(asked.messages[0]), asked.model, asked.body["temperature"]) == ("Be brief.", "other", 0)
    assert users.ann.get("/runs", limit=1)["items"][0]["prompt_version"] == "brief"


def test_a_choice_holds_for_one_run_and_an_unknown_one_is_refused(users):
    first = users.ann.invoke("hi", prompt_version="brief")
    second = users.ann.invoke("hi", session_id=first["session_id"])
    assert (first["output"], second["output"], second["prompt_version"]) == ("other says: hi", "house says: hi", "base")
    assert "Available: base, brief" in users.ann.invoke("hi", 400, prompt_version="breif")["detail"]
    assert "Available: none" in users.ann.invoke("hi", 400, agent="line", prompt_version="brief")["detail"]


def test_only_an_admin_reads_the_texts_of_prompts(users):
    def listed(api):
        return [(v["name"], v["share"], v["prompt"]) for v in api.get("/agents/desk/prompts")["items"]]

    assert listed(users.boss) == [("base", 1, "Be kind."), ("brief", 0, "Be brief.")]
    assert listed(users.ann) == [("base", 1, None), ("brief", 0, None)]
    users.bob.get("/agents/desk/prompts", 404)


def test_invoke_gives_the_steps_calls_and_results_on_request(users):
    run = users.ann.invoke(script(Call("find_order", order_id=7), Say("{result}")), agent="line", context=True)
    (call,) = run["context"]["tool_calls"]
    assert (call["agent"], call["arguments"], call["outcome"]) == ("desk", {"order_id": 7}, "success")
    assert call["result"] and [step["status"] for step in run["context"]["steps"]] == ["completed"]
    assert users.ann.get(f"/runs/{run['run_id']}/context") == run["context"]
    users.bob.get(f"/runs/{run['run_id']}/context", 404)
    assert "context" not in users.ann.invoke("hi")


def test_a_waiting_run_has_its_context_so_far_and_a_working_one_has_none(users):
    waiting = users.ann.invoke(script(Call("refund", order_id=7)), 202, context=True)
    assert [(call["name"], call["outcome"]) for call in waiting["context"]["tool_calls"]] == [("refund", None)]
    working = users.ann.invoke(script(Hold()), 202, context=True, wait=False)
    users.ann.get(f"/runs/{working['run_id']}/context", 409)
    users.ann.post(f"/runs/{working['run_id']}/cancel")


def test_feedback_is_filtered_totalled_by_version_and_exported(users):
    api, session = users.ann, uuid.uuid4().hex

    def rate(text, version, **given):
        run = api.invoke(text, session_id=session, prompt_version=version)
        return api.post("/feedback", 201, run_id=run["run_id"], **given)

    poor, good = rate("one", "base", rating=1), rate("two", "base", rating=4, comment="Fine.")
    rate("three", "brief", rating=2, correction=" ")
    changed = api.post("/feedback", 200, run_id=poor["run_id"], correction={"team": "billing"})
    assert changed == poor | {"correction": {"team": "billing"}}

    def inputs(**filters):
        return [item["input"] for item in api.everything("/feedback", session_id=session, **filters)]

    assert inputs() == ["three", "two", "one"]
    assert [inputs(corrected=True), inputs(min_rating=2, max_rating=3), inputs(prompt_version="brief")] == [
        ["one"],
        ["three"],
        ["three"],
    ]
    totals = api.get("/feedback/totals", session_id=session)["items"]
    assert [(t["prompt_version"], t["count"], t["mean_rating"], t["corrections"]) for t in totals] == [
        ("base", 2, 2.5, 1),
        ("brief", 1, 2, 0),
    ]
    cases = map(json.loads, api.http.get("/feedback/export", params={"session_id": session}).text.splitlines())
    assert [(case["input"], case["expected_output"]) for case in cases] == [
        ("one", {"team": "billing"}),
        ("two", good["output"]),
    ]
    api.send("DELETE", f"/sessions/{session}", 204)
    api.get(f"/feedback/{good['id']}", 404)


def test_only_its_author_and_admins_see_feedback(users):
    run_id = users.ann.invoke("mine")["run_id"]
    anns, bosses = (api.post("/feedback", 201, run_id=run_id, correction="x") for api in (users.ann, users.boss))
    assert users.ann.everything("/feedback", run_id=run_id) == [anns]
    assert users.boss.everything("/feedback", run_id=run_id) == [bosses, anns]
    for stranger in (users.bob, users.eve):
        stranger.post("/feedback", 404, run_id=run_id, rating=1)
        stranger.send("DELETE", f"/feedback/{anns['id']}", 404)
        assert stranger.get("/feedback")["items"] == stranger.get("/feedback/totals")["items"] == []
        assert stranger.http.get("/feedback/export").text == ""
    users.ann.send("DELETE", f"/feedback/{bosses['id']}", 404)
    users.boss.send("DELETE", f"/feedback/{anns['id']}", 204)
    assert users.ann.everything("/feedback", run_id=run_id) == []


@pytest.mark.parametrize("given", [{}, {"comment": " "}, {"rating": 0}, {"rating": 6}, {"rating": True}])
def test_invalid_or_empty_feedback_is_refused(users, given):
    assert "rating" in users.ann.post("/feedback", 400, run_id=users.ann.invoke("hi")["run_id"], **given)["detail"]
