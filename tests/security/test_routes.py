"""What a daemon with `server.auth` asks of every request, whatever its protocol."""

import base64
import re
import socket
import sqlite3
from contextlib import closing

import psutil
import pytest
from starlette.routing import Route, WebSocketRoute
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from agentpool import AgentPool
from agentpool_server import create_app
from tests.security.team import JWT_SECRET, KEYS, LIMIT, MCP_HEADERS, MODEL_KEY, bearer, starts
from tests.support.daemon import DEADLINE
from tests.support.upstream import Call, HttpError, Say, script

OPEN = {"/health", "/readiness", "/.well-known/agent-card.json", "/a2a/{name}/.well-known/agent-card.json"}
OPEN |= {"/studio/inbox/{interrupt_id}"}  # only a redirect
OPEN |= {"/slack/events", "/slack/actions"}  # they need Slack's signature, and are 404 without a signing secret
OPEN |= {"/sign-in/{id}", "/sign-in/{issuer}/callback"}  # they connect no account without the user's credential or code
OPEN |= {"/", "/studio", "/studio/", "/studio/assets/{name:path}"}  # the sign-in page, its redirects and its assets
POSTS = [*dict.fromkeys(path for path, _ in starts("desk", "").values()), "/mcp", "/acp", "/opencode/session"]


def handshake_status(daemon, path, **options):
    try:
        with connect(f"ws://127.0.0.1:{daemon.port}{path}", proxy=None, **options):
            return 101
    except InvalidStatus as refusal:
        return refusal.response.status_code


@pytest.mark.parametrize("headers", [{}, {"authorization": "Bearer wrong"}], ids=["none", "wrong"])
def test_only_a_short_list_of_routes_answers_without_a_credential(daemon, http, headers):
    routes, answering = create_app(AgentPool(daemon.config, db="memory")).routes, set()
    assert len(routes) > 100
    for route in routes:
        assert isinstance(route, Route | WebSocketRoute), f"walk into {route} too"
        path = re.sub(r"{[^}]*}", "desk", route.path)
        if isinstance(route, WebSocketRoute):
            statuses = {handshake_status(daemon, path, additional_headers=headers)}
        else:
            methods = route.methods or ("GET", "POST", "PUT", "PATCH", "DELETE")
            statuses = {http[None].request(method, path, headers=headers).status_code for method in methods}
        if statuses != {401}:
            answering.add(route.path)
    assert answering == OPEN


def test_a_refusal_has_a_challenge_and_the_protocols_shape(http):
    response = http[None].get("/v1/models")
    assert response.headers["www-authenticate"].startswith("Bearer")
    assert response.json()["error"]["code"] == "invalid_api_key"


def test_a_credential_is_read_from_wherever_clients_put_it(daemon, http):
    key = KEYS["ann"]
    basic = base64.b64encode(f"opencode:{key}".encode()).decode()
    places = [bearer("ann"), {"x-api-key": key}, {"api-key": key}, {"authorization": f"Basic {basic}"}]
    assert [http[None].get("/v1/models", headers=headers).status_code for headers in places] == [200] * 4
    with connect(f"ws://127.0.0.1:{daemon.port}/acp", subprotocols=["bearer", key], proxy=None) as browser:
        assert browser.subprotocol == "bearer"


def test_cards_and_openapi_say_how_to_authenticate(http):
    card = http[None].get("/a2a/desk/.well-known/agent-card.json").json()
    assert card["securitySchemes"]["bearer"]["httpAuthSecurityScheme"]["scheme"] == "Bearer"
    assert [list(each["schemes"]) for each in card["securityRequirements"]] == [["bearer"], ["apiKey"]]
    document = http["ann"].get("/api/v1/openapi.json").json()
    assert document["security"] == [{name: []} for name in document["components"]["securitySchemes"]] != []
    missing = http[None].get("/a2a/nobody/.well-known/agent-card.json")
    assert (missing.status_code, "vault" in missing.text) == (404, False)


def test_only_a_listed_page_may_call(daemon, http):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    listed, other = {"origin": "http://localhost:3000"}, {"origin": "http://localhost:3001"}
    allowed = [
        http[None].options("/agui/desk", headers=asking | listed),
        http["ann"].get("/v1/models", headers=listed),
        http[None].get("/v1/models", headers=listed),
    ]
    assert [response.status_code for response in allowed] == [200, 200, 401]
    assert {response.headers["access-control-allow-origin"] for response in allowed} == {listed["origin"]}
    for refused in (
        http[None].options("/agui/desk", headers=asking | other),
        http["ann"].get("/v1/models", headers=other),
    ):
        assert (refused.status_code, "access-control-allow-origin" in refused.headers) == (403, False)
    sockets = [handshake_status(daemon, "/acp", additional_headers=bearer("ann") | page) for page in (listed, other)]
    assert sockets == [101, 403]


def status_before_the_end(daemon, path, framing, beginning):
    """Send the beginning of a body, and never the rest: only a server that does not wait for it answers."""
    headers = {"host": "localhost", "content-type": "application/json", **bearer("ann"), **MCP_HEADERS, **framing}
    head = f"POST {path} HTTP/1.1\r\n" + "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    with socket.create_connection(("127.0.0.1", daemon.port), DEADLINE) as client, client.makefile("rb") as answer:
        client.sendall(head.encode() + b"\r\n" + beginning)
        return int(answer.readline().split()[1])


@pytest.mark.parametrize("path", POSTS)
def test_oversized_and_over_nested_bodies_are_refused_before_they_end(daemon, path):
    chunk = b"%x\r\n%s\r\n" % (LIMIT + 1, b" " * (LIMIT + 1))
    assert status_before_the_end(daemon, path, {"content-length": 2**40}, b"") == 413
    assert status_before_the_end(daemon, path, {"transfer-encoding": "chunked"}, chunk) == 413
    assert status_before_the_end(daemon, path, {"content-length": LIMIT}, b'{"a":[' * 100) == 400


@pytest.mark.slow
def test_memory_stays_flat_while_a_huge_body_arrives(daemon, http):
    process = psutil.Process(daemon.pid)
    before = process.memory_info().rss
    response = http["ann"].post("/v1/chat/completions", content=(b" " * LIMIT for _ in range(200)))
    assert response.status_code == 413
    assert process.memory_info().rss - before < 30 * LIMIT


def test_brackets_in_strings_are_not_nesting(http):
    path, body = starts("desk", '\\"' + "[{" * 500)["rest"]
    assert http["ann"].post(path, json=body).json()["status"] == "completed"


@pytest.mark.parametrize("message", ["[" * 1000, " " * (2 * LIMIT + 1)], ids=["nested", "oversized"])
def test_a_socket_is_closed_for_a_message_over_a_limit(editor, message):
    link = editor("ann").socket
    with pytest.raises(ConnectionClosed) as closed:
        link.send(message)
        link.recv(DEADLINE)
    assert closed.value.rcvd.code == 1009


@pytest.mark.slow
def test_no_secret_reaches_a_response_the_log_or_the_store(daemon, http):
    secrets, ann = [JWT_SECRET, MODEL_KEY, *KEYS.values()], http["ann"]
    turns = [
        ("desk", script(Call("tell"), Say("{result}"))),
        ("desk", script(Call("stumble"), Say("{result}"))),
        ("desk", script(HttpError(401, f"Incorrect API key: {MODEL_KEY}"))),
        ("clumsy", "Hello"),
    ]
    said = [ann.post(path, json=body).text for turn in turns for path, body in starts(*turn).values()]
    said += [ann.get(f"/api/v1/runs/{run['run_id']}/events").text for run in ended_runs(ann)]
    paths = ("/api/v1/openapi.json", "/api/v1/agents/desk/card", "/opencode/config", "/opencode/provider", "/metrics")
    said += [http["boss"].get(path).text for path in paths]
    with closing(sqlite3.connect(daemon.folder / ".agentpool/agents.db")) as database:
        stored = "\n".join(database.iterdump())
    for place in ("\n".join(said), daemon.log, stored):
        assert "[redacted]" in place
        assert [secret for secret in secrets if secret in place] == []


def ended_runs(client):
    return [run for run in client.get("/api/v1/runs").json()["items"] if run["ended_at"]]
