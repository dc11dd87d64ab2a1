"""Cards, bad input, and the npm clients."""

import json
import subprocess
import sys

import httpx2
import pytest

from tests.protocols.a2a.client import unique
from tests.support.daemon import DEADLINE, child_env, demo_files, wait_until
from tests.support.upstream import Call, Say, script
from tests.test_docs import ROOT, blocks

CARD = ".well-known/agent-card.json"


@pytest.fixture
def http(daemon):
    with httpx2.Client(base_url=daemon.url, timeout=DEADLINE) as http:
        yield http


def message(**fields):
    return {"message": {"messageId": unique(), "role": "ROLE_USER", "parts": [{"text": "hi"}], **fields}}


def call(method, params):
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})


def test_each_node_has_a_card_and_the_default_one_is_at_the_root(http, daemon):
    desk, judge = (http.get(f"/a2a/{name}/{CARD}").json() for name in ("desk", "judge"))
    assert http.get(f"/{CARD}").json() == desk
    assert (desk["description"], judge["defaultOutputModes"]) == (
        "Answers questions about orders.",
        ["application/json"],
    )
    assert {i["url"] for i in judge["supportedInterfaces"]} == {f"{daemon.url}/a2a/judge{end}" for end in ("", "/rest")}


@pytest.mark.parametrize(
    ("host", "shown"), [("localhost:81", "localhost:81"), ("0.0.0.0:81", "localhost:81"), ("[::]:81", "localhost:81")]
)
def test_a_card_names_the_host_that_was_asked_but_no_wildcard(http, host, shown):
    assert http.get(f"/{CARD}", headers={"host": host}).json()["url"] == f"http://{shown}/a2a/desk"


@pytest.mark.parametrize("path", ["/a2a/desk", "/a2a/desk/"])
def test_unknown_fields_a_trailing_slash_and_a_missing_version_do_no_harm(http, path):
    answer = http.post(path, content=call("SendMessage", {**message(novel=1), "novel": 2})).json()
    assert answer["result"]["task"]["artifacts"][0]["parts"] == [{"text": "desk says: hi"}]


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("{", -32700),
        (b"\xff", -32700),
        ("[]", -32600),
        ("7", -32600),
        ('{"jsonrpc": "1.0", "id": 1, "method": "GetTask"}', -32600),
        (call("Dance", {}), -32601),
        (call("SendMessage", {}), -32602),
        (call("SendMessage", {"message": 5}), -32602),
        (call("SendMessage", message(parts=[])), -32602),
        (call("SendMessage", message(parts=[{}])), -32602),
        (call("SendMessage", message(parts=[{"text": " "}])), -32602),
        (call("SendMessage", message(parts=[{"text": "\ud83d"}])), -32602),
        (call("SendMessage", message(parts=[{"data": {"n": 10**400}}])), -32602),
        (call("SendMessage", message(parts=[{"data": {"n": float("inf")}}])), -32602),
        (call("SendMessage", message(messageId="")), -32602),
        (call("SendMessage", message(role="ROLE_AGENT")), -32602),
        (call("SendMessage", message(contextId="x" * 300)), -32602),
        (call("SendStreamingMessage", message(taskId="none")), -32001),
        (call("GetTask", {}), -32602),
        (call("GetTask", {"id": "\0"}), -32001),
        (call("ListTasks", {"pageSize": 0}), -32602),
        (call("ListTasks", {"status": 99}), -32602),
        (call("GetExtendedAgentCard", {}), -32004),
        (call("message/send", {"message": {}}), -32602),
        (call("tasks/get", {"id": "none"}), -32001),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_bad_input_gets_its_json_rpc_code(http, daemon, body, code):
    assert http.post("/a2a/desk", content=body).json()["error"]["code"] == code
    assert "Traceback" not in daemon.log


def test_an_unknown_version_is_refused(http):
    answer = http.post("/a2a/desk", content=call("SendMessage", message()), headers={"a2a-version": "7.0"})
    assert answer.json()["error"]["code"] == -32009


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("POST", "desk/rest/message:send", "{", 400),
        ("POST", "desk/rest/message:send", b"\xff", 400),
        ("POST", "desk/rest/message:send", "7", 400),
        ("POST", "desk/rest/message:stream", "{}", 400),
        ("GET", "desk/rest/tasks?pageSize=many", None, 400),
        ("GET", "desk/rest/tasks/none", None, 404),
        ("GET", "desk/rest/other/tasks", None, 404),
        ("GET", "nobody/rest/tasks", None, 404),
        ("GET", CARD, None, 404),
    ],
)
def test_bad_input_gets_its_http_status(http, daemon, method, path, body, status):
    response = http.request(method, f"/a2a/{path}", content=body)
    assert response.status_code == response.json()["error"]["code"] == status
    assert "Traceback" not in daemon.log


@pytest.mark.parametrize(("path", "code"), [("/a2a/desk", -32600), ("/a2a/desk/rest/message:send", 413)])
@pytest.mark.parametrize("chunked", [False, True])
def test_an_oversized_body_is_refused(http, path, code, chunked):
    body = b" " * 100_001
    response = http.post(path, content=iter([body]) if chunked else body)
    assert (response.status_code, response.json()["error"]["code"]) == (413, code)


@pytest.mark.sample()
@pytest.mark.slow
@pytest.mark.parametrize(
    ("script_name", "binding"), [("a2a.mjs", "JSONRPC"), ("a2a.mjs", "HTTP+JSON"), ("a2a03.mjs", "JSONRPC")]
)
def test_the_npm_clients_stream_answer_and_read_without_a_warning(daemon, node, webhooks, binding, script_name):
    prompt, url = script(Call("refund", order_id=6), Say("Done: {result}")), webhooks.new_url()
    done = node(script_name, f"{daemon.url}/a2a/desk/", binding, prompt, url)
    assert done.stderr == ""
    assert json.loads(done.stdout) == {
        "asked": {"order_id": 6},
        "snapshot": "task",
        "streamed": "Done: refunded order 6",
        "stored": "Done: refunded order 6",
        "next": "desk says: thanks",
    }
    body = wait_until(
        lambda: [received.body for received in webhooks.requests[url] if "artifacts" in json.dumps(received.body)]
    )[0]
    assert body["kind"] == "task" if script_name == "a2a03.mjs" else list(body) == ["task"]


@pytest.mark.soak
def test_the_manuals_example_runs(start_daemon):
    shop = demo_files()
    daemon = start_daemon((ROOT / "configs/demo.yml").read_text(encoding="utf-8"), "--protocol", "a2a", files=shop)
    example = blocks(ROOT / "docs/clients/a2a.md", "python")[0].replace("http://127.0.0.1:8000", daemon.url)
    done = subprocess.run(
        [sys.executable, "-c", example], env=child_env(), capture_output=True, text=True, timeout=DEADLINE
    )
    question, _, answer = done.stdout.splitlines()
    assert (done.returncode, done.stderr) == (0, "")
    assert "wants to run refund" in question
    assert "refunded" in answer.lower()
