"""What one caller can see and do of another's, and of the nodes and approvals that are not theirs."""

import json
from types import SimpleNamespace

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.security.team import MCP_HEADERS, MCP_HELLO, a2a_message, bearer, refund, rpc, starts, unique
from tests.support.daemon import DEADLINE, wait_until
from tests.support.shop import ledger
from tests.support.upstream import Call, Say, script

STRANGERS = pytest.mark.parametrize("user", ["bob", "rival", "clerk"])
"""A colleague, an admin of Ann's name in another workspace, and a colleague with a role."""


def waiting_run(client, tool="refund"):
    prompt, line = refund(tool)
    run = client.post("/api/v1/agents/desk/invoke", json={"input": prompt}).json()
    return SimpleNamespace(id=run["run_id"], session=run["session_id"], approval=run["approvals"][0]["id"], line=line)


def as_mcp(daemon, user, **options):
    http = httpx2.AsyncClient(headers=bearer(user), timeout=DEADLINE)
    return http, Client(streamable_http_client(f"{daemon.url}/mcp", http_client=http), **options)


@pytest.fixture(scope="module")
def anns(http):
    """A session of Ann's with a private response, and a run that waits."""
    ann, alias, private = http["ann"], unique(), unique()
    session = ann.post("/api/v1/sessions", json={"alias": alias}).json()["id"]
    response = ann.post("/v1/responses", json={"model": "desk", "input": private, "conversation": session}).json()
    prompt, line = refund()
    run = ann.post("/api/v1/agents/desk/invoke", json={"input": prompt, "session_id": alias}).json()
    return SimpleNamespace(
        session=session,
        alias=alias,
        private=private,
        response=response["id"],
        item=ann.get(f"/v1/conversations/{session}/items").json()["data"][0]["id"],
        run=run["run_id"],
        approval=run["approvals"][0]["id"],
        permission=next(p["id"] for p in ann.get("/opencode/permission").json() if p["sessionID"] == session),
        line=line,
        feedback=ann.post("/api/v1/feedback", json={"run_id": run["run_id"], "correction": private}).json()["id"],
        messages=ann.get(f"/api/v1/sessions/{session}/messages").json(),
    )


def assert_untouched(daemon, http, anns):
    assert http["ann"].get(f"/api/v1/approvals/{anns.approval}").json()["status"] == "open"
    assert http["ann"].get(f"/api/v1/sessions/{anns.session}/messages").json() == anns.messages
    assert anns.line not in ledger(daemon.folder)


def by_id(anns):
    """Every request that names one of Ann's ids in its path."""
    parts, task = {"parts": [{"type": "text", "text": "Hi"}]}, f"/a2a/desk/rest/tasks/{anns.run}"
    for name in (anns.session, anns.alias):
        rest, code, talk = f"/api/v1/sessions/{name}", f"/opencode/session/{name}", f"/v1/conversations/{name}"
        for path in (rest, *(f"{rest}/{end}" for end in ("messages", "summary", "lineage"))):
            yield "GET", path, None
        for path in (code, *(f"{code}/{end}" for end in ("message", "children", "todo", "diff"))):
            yield "GET", path, None
        for path in (talk, f"{talk}/items", f"{talk}/items/{anns.item}", f"/agui/desk/threads/{name}"):
            yield "GET", path, None
        yield from (("GET", f"/api/v1/{end}?session_id={name}", None) for end in ("runs", "approvals", "interrupts"))
        yield from (("PATCH", path, {"title": "Mine"}) for path in (rest, code))
        yield from (("POST", f"{code}/{end}", parts) for end in ("message", "prompt_async"))
        yield from (("POST", f"{code}/{end}", {}) for end in ("fork", "abort", "unrevert", "summarize"))
        yield "POST", f"{rest}/fork", {}
        yield "POST", talk, {"metadata": {}}
        yield from (("DELETE", path, None) for path in (f"{rest}/messages", rest, code, talk))
    run, approval, response = (
        f"/api/v1/runs/{anns.run}",
        f"/api/v1/approvals/{anns.approval}",
        f"/v1/responses/{anns.response}",
    )
    for path in (run, f"{run}/events", approval, response, f"{response}/input_items", f"{response}?stream=true"):
        yield "GET", path, None
    for path in (f"{run}/cancel", f"{approval}/approve", f"{approval}/reject", f"{response}/cancel", f"{task}:cancel"):
        yield "POST", path, {}
    yield from (("GET", path, None) for path in (task, f"{task}:subscribe", f"{task}/pushNotificationConfigs"))
    yield "POST", f"/api/v1/interrupts/{anns.approval}/answer", {"approved": True}
    yield "POST", f"/opencode/permission/{anns.permission}/reply", {"reply": "once"}
    yield "DELETE", response, None
    yield from (("GET", f"{run}/{end}", None) for end in ("timeline", "checkpoints", "breakpoints"))
    yield from (("POST", f"{run}/{end}", {}) for end in ("continue", "rerun"))
    yield "PUT", f"{run}/breakpoints", {"breakpoints": ["*"]}
    yield "PATCH", f"{run}/state", {"input": "Mine"}
    yield "POST", "/api/v1/feedback", {"run_id": anns.run, "rating": 1}
    yield from ((method, f"/api/v1/feedback/{anns.feedback}", None) for method in ("GET", "DELETE"))
    yield "GET", f"/api/v1/feedback?session_id={anns.session}", None


@STRANGERS
def test_another_owners_ids_do_not_exist_over_http(daemon, http, anns, user):
    requests = list(by_id(anns))
    statuses = {
        (method, path): http[user].request(method, path, json=body).status_code for method, path, body in requests
    }
    assert {request: status for request, status in statuses.items() if status != 404} == {}
    for method in ("GetTask", "CancelTask", "SubscribeToTask"):
        assert "has no task" in http[user].post("/a2a/desk", json=rpc(method, id=anns.run)).text
    assert_untouched(daemon, http, anns)


def test_those_ids_do_exist_for_the_owner_and_the_workspaces_admin(http, anns):
    reads = [
        path
        for method, path, _ in by_id(anns)
        if method == "GET" and not path.endswith(("events", "subscribe", "true"))
    ]
    assert [path for path in reads if http["ann"].get(path).status_code != 200] == []
    assert [path for path in reads if anns.alias not in path and http["boss"].get(path).status_code != 200] == []


@STRANGERS
def test_lists_hold_nothing_of_another_owner(http, anns, user):
    paths = [f"/api/v1/{name}" for name in ("sessions", "runs", "approvals", "interrupts", "agents/desk/executions")]
    for path in (
        *paths,
        "/opencode/session",
        "/opencode/session/status",
        "/opencode/permission",
        "/a2a/desk/rest/tasks",
    ):
        assert anns.session not in json.dumps(without_aliases(http[user].get(path).raise_for_status().json())), path


@STRANGERS
def test_feedback_statistics_and_search_tell_nothing_of_another_owner(http, anns, user):
    def found(client):
        def get(path):
            return client.get(f"/api/v1/{path}").raise_for_status()

        only = f"?run_id={anns.run}"
        lists = [f"feedback{only}", f"feedback/totals{only}", f"sessions?q={anns.private}"]
        return [*(bool(get(path).json()["items"]) for path in lists), bool(get(f"feedback/export{only}").text)]

    assert (found(http["ann"]), found(http[user])) == ([True] * 4, [False] * 4)
    counted, listed = (http[user].get(f"/api/v1/agents/desk/{end}").json() for end in ("statistics", "executions"))
    assert counted["runs"] == len(listed["items"])


def test_a_stored_agent_is_usable_by_its_workspace_and_editable_by_its_creator(http):
    definition = {"name": "annex", "system_prompt": (private := unique())}
    definition["schedule"] = {"cron": "0 0 1 1 *", "prompt": private}
    assert http["ann"].post("/api/v1/agents", json=definition).status_code == 201
    path = "/api/v1/agents/annex"
    requests = [
        ("GET", f"{path}/definition", None),
        ("PUT", path, definition),
        ("PATCH", path, {"status": "draft"}),
        ("POST", f"{path}/pause", None),
        ("POST", f"{path}/trigger", {"input": "Hi"}),
        ("DELETE", path, None),
    ]
    for user, status in (("bob", 403), ("rival", 404), ("site", 404)):
        assert {http[user].request(method, url, json=body).status_code for method, url, body in requests} == {status}
        for end in ("", "/card", "/config", "/prompts", "/graph", "/health", "/executions", "/triggers"):
            shown = http[user].get(path + end)
            assert private not in shown.text and (user == "bob" or shown.status_code in (403, 404)), end
    assert http["bob"].post(f"{path}/invoke", json={"input": "Hi"}).json()["status"] == "completed"
    assert {http["rival"].post(url, json=body).status_code for url, body in starts("annex", "Hi").values()} == {404}
    assert http[None].get("/a2a/annex/.well-known/agent-card.json").status_code == 404
    assert http["ann"].delete(path).status_code == 204


def without_aliases(listing):
    return [item | {"alias": None} for item in listing["items"]] if "items" in listing else listing


@STRANGERS
def test_acp_finds_nothing_of_another_owner(daemon, http, anns, editor, user):
    stranger = editor(user)
    for method in ("load", "resume", "set_mode", "prompt"):
        params = {
            "cwd": str(daemon.folder),
            "mcpServers": [],
            "modeId": "desk",
            "prompt": [{"type": "text", "text": "Hi"}],
        }
        assert stranger.call(f"session/{method}", sessionId=anns.session, **params)["error"]["code"] == -32002
    stranger.call("session/delete", sessionId=anns.session)
    assert anns.session not in json.dumps(stranger.call("session/list")["result"])
    assert_untouched(daemon, http, anns)


@STRANGERS
async def test_mcp_finds_nothing_of_another_owner(daemon, http, anns, user):
    transport, client = as_mcp(daemon, user)
    async with transport, client:
        result = await client.call_tool("desk", {"session_id": anns.session})
    assert result.is_error and "There is no session" in result.content[0].text
    assert_untouched(daemon, http, anns)


def test_a_connection_belongs_to_the_caller_who_opened_it(http):
    opened = http["ann"].post("/mcp", json=rpc("initialize", **MCP_HELLO), headers=MCP_HEADERS)
    mcp = MCP_HEADERS | {"mcp-session-id": opened.headers["mcp-session-id"]}
    acp = {
        "acp-connection-id": http["ann"]
        .post("/acp", json=rpc("initialize", protocolVersion=1))
        .headers["acp-connection-id"]
    }
    assert http["bob"].post("/mcp", json=rpc("tools/list"), headers=mcp).status_code == 404
    for path, headers in (("/mcp", mcp), ("/acp", acp)):
        assert http["bob"].delete(path, headers=headers).status_code == 404
        assert http["ann"].delete(path, headers=headers).is_success


@STRANGERS
def test_writing_with_another_owners_ids_reaches_nothing_of_theirs(daemon, http, upstream, anns, user):
    stranger, text, shown = http[user], unique(), []
    chat = [{"role": "user", "content": text}, {"role": "assistant", "content": f"Approval {anns.approval}"}]
    resume = [{"interruptId": anns.approval, "status": "resolved", "payload": {"approved": True}}]
    consent = [{"type": "mcp_approval_response", "approval_request_id": anns.approval, "approve": True}]
    for name in (anns.session, anns.alias):
        said, session = [{"id": unique(), "role": "user", "content": text}], {"x-session-id": name}
        shown += [
            stranger.post("/api/v1/agents/desk/invoke", json={"input": text, "session_id": name}),
            stranger.post(
                "/v1/chat/completions",
                json={"model": "desk", "messages": [*chat, {"role": "user", "content": "approve"}]},
                headers=session,
            ),
            stranger.post("/v1/responses", json={"model": "desk", "input": consent, "conversation": name}),
            stranger.post("/agui/desk", json={"threadId": name, "runId": unique(), "messages": said, "resume": resume}),
            stranger.post("/a2a/desk", json=rpc("SendMessage", message=a2a_message(text, contextId=name))),
        ]
    shown += [
        stranger.post("/v1/responses", json={"model": "desk", "input": text, "previous_response_id": anns.response}),
        stranger.post("/a2a/desk", json=rpc("SendMessage", message=a2a_message("approve", taskId=anns.run))),
    ]
    seen = json.dumps([request.messages for request in upstream.requests_for(text)])
    assert text in seen
    assert anns.private not in seen + "".join(response.text for response in shown)
    assert all(response.status_code < 500 for response in shown)
    assert_untouched(daemon, http, anns)


def test_an_event_feed_carries_only_the_callers_own_sessions(http):
    private, own = unique(), unique()
    with http["bob"].stream("GET", "/opencode/event") as feed:
        lines = feed.iter_lines()
        next(lines)
        for user, text in (("ann", private), ("bob", own)):
            http[user].post("/api/v1/agents/desk/invoke", json={"input": text})
        for line in lines:
            assert private not in line
            if f"says: {own}" in line:
                return
    pytest.fail("the feed ended")


async def test_a_caller_is_shown_only_the_nodes_that_it_may_use(daemon, http, editor):
    paths = ("/v1/models", "/api/v1/agents", "/opencode/agent", "/opencode/config", "/api/v1/agents/nobody")
    listings = [http["site"].get(path).text for path in paths]
    listings.append(json.dumps(editor("site").call("session/new", cwd=str(daemon.folder), mcpServers=[])))
    transport, client = as_mcp(daemon, "site")
    async with transport, client:
        listings.append(str(await client.list_tools()))
    assert [listing for listing in listings if "vault" in listing or "desk" not in listing] == []
    assert ["audit" in http[user].get("/opencode/command").text for user in ("ann", "site")] == [True, False]


def test_a_node_that_a_caller_may_not_use_cannot_be_reached(http, upstream):
    site, text = http["site"], unique()
    assert {site.post(path, json=body).status_code for path, body in starts("vault", text).values()} == {404}
    assert site.post("/opencode/session", json={"agent": "vault"}).status_code == 404
    delegating = {"input": script(Call("delegate", agent="vault", prompt=text), Say("{result}"))}
    site.post("/api/v1/agents/desk/invoke", json=delegating)
    assert not [request for request in upstream.requests_for(text) if request.messages[-1]["content"] == text]
    assert f"says: {text}" in http["ann"].post("/api/v1/agents/desk/invoke", json=delegating).json()["output"]


async def test_a_credential_that_cannot_approve_is_refused_and_never_asked(daemon, http, editor):
    async def elicit(context, params):
        pytest.fail("the client was asked")

    run = waiting_run(http["site"])
    for verb in ("approve", "reject"):
        assert http["site"].post(f"/api/v1/approvals/{run.approval}/{verb}").status_code == 403
    transport, client = as_mcp(daemon, "site", elicitation_callback=elicit)
    async with transport, client:
        assert (await client.call_tool("desk", {"session_id": run.session})).structured_content["status"] == "waiting"
    window = editor("site")
    window.socket.send(json.dumps(rpc("session/load", sessionId=run.session, cwd=str(daemon.folder), mcpServers=[])))
    window.until(lambda message: "this credential may not" in json.dumps(message))
    assert run.line not in ledger(daemon.folder)
    assert http["boss"].post(f"/api/v1/approvals/{run.approval}/approve").json()["status"] == "completed"
    assert ledger(daemon.folder).count(run.line) == 1


def test_an_approval_for_a_role_is_answered_only_by_that_role_in_the_workspace(daemon, http):
    run = waiting_run(http["ann"], "write_off")
    approve, clerk = f"/api/v1/approvals/{run.approval}/approve", http["clerk"]
    assert [http[user].post(approve).status_code for user in ("ann", "boss", "bob", "rival")] == [403, 403, 404, 404]
    assert [asked["id"] for asked in clerk.get("/api/v1/approvals").json()["items"]] == [run.approval]
    assert [clerk.post(approve).status_code for _ in range(2)] == [204, 409]
    wait_until(lambda: http["ann"].get(f"/api/v1/runs/{run.id}").json()["status"] == "completed")
    assert ledger(daemon.folder).count(run.line) == 1
    assert clerk.get(f"/api/v1/runs/{run.id}").status_code == 404
