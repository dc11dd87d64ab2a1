"""Bounds on requests and connections, on a daemon whose memory and open files are capped."""

import itertools
import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx2
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from agentpool.decoding import well_formed
from tests.security.team import starts
from tests.support.daemon import DEADLINE, child_env, free_port, is_listening, run_cli, wait_until, write_manifest
from tests.support.upstream import Call, Hold, Say, script

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can limit another process")

MANIFEST = """
agents:
  desk:
    model: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}"}
server: {request_timeout: 1s, max_connections: 8, max_messages: 50}
"""
CHAT = "/v1/chat/completions"
MANY_VALUES = "[" + "[]," * 2_000_000 + "[]]"
JSON = {"content-type": "application/json"}


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    daemon = start_module_daemon(MANIFEST)
    resource.prlimit(daemon.pid, resource.RLIMIT_AS, (4 * 2**30, 4 * 2**30))
    return daemon


def opened(daemon, sent=b""):
    connection = socket.create_connection(("127.0.0.1", daemon.port), DEADLINE)
    connection.sendall(sent)
    return connection


def chat(url, *messages):
    return httpx2.post(url + CHAT, json={"model": "desk", "messages": messages}, timeout=DEADLINE)


def user(text):
    return {"role": "user", "content": text}


def test_too_many_values_are_refused_on_every_protocol(daemon):
    for path in [*(path for path, _ in starts("desk", "Hi").values()), "/mcp", "/acp"]:
        refused = httpx2.post(daemon.url + path, content=f'{{"input": {MANY_VALUES}}}', headers=JSON)
        assert (refused.status_code, "max_json_values" in refused.text) == (400, True), path
    with connect(f"ws://127.0.0.1:{daemon.port}/acp") as websocket, pytest.raises(ConnectionClosed, match="values"):
        websocket.send(MANY_VALUES)
        websocket.recv(DEADLINE)


def test_a2a_takes_a_tenth_of_the_values(daemon):
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"data": [0] * 25_000}]}
    refused = httpx2.post(f"{daemon.url}/a2a/desk/rest/message:send", json={"message": message}, timeout=DEADLINE)
    assert (refused.status_code, "over 25000 values" in refused.text) == (400, True)


def test_values_inside_tool_arguments_count_and_those_in_other_text_do_not(daemon):
    function = {"name": "find", "arguments": json.dumps({"ids": [0] * 100_000})}
    calls = [{"id": f"call_{number}", "type": "function", "function": function} for number in range(3)]
    assert "max_json_values" in chat(daemon.url, {"role": "assistant", "tool_calls": calls}, user("Hi")).text
    assert chat(daemon.url, user("[" + "0," * 300_000 + "0]")).status_code == 200


def test_too_many_messages_are_refused(daemon):
    assert chat(daemon.url, *[user("Hi")] * 50).status_code == 200
    refused = chat(daemon.url, *[user("Hi")] * 51)
    assert (refused.status_code, "max_messages" in refused.text) == (400, True)


def test_messages_and_parts_are_counted_before_any_is_validated(daemon):
    bodies = {"messages": [0] * 51}, {"input": [{"content": [0] * 200}]}, {"tools": [0] * 201}
    for path, body in itertools.product([CHAT, "/v1/messages", "/v1/responses", "/agui/desk", "/vercel/desk"], bodies):
        refused = httpx2.post(daemon.url + path, json=body)
        assert (refused.status_code, "max_messages" in refused.text) == (400, True), path


def test_only_a_lone_half_of_a_surrogate_pair_is_replaced(daemon):
    text = "\ud83d \ude00 \ud83d\U0001f600 \\ud83d\ude00 \\\ud83d"
    body = json.dumps({"model": "desk", "messages": [user(text)]})
    reply = httpx2.post(daemon.url + CHAT, content=body, headers=JSON, timeout=DEADLINE).json()
    assert reply["choices"][0]["message"]["content"] == f"desk says: {well_formed(text)}"


@pytest.mark.soak
@pytest.mark.parametrize("protocol", ["acp", "mcp"])
def test_too_many_values_are_refused_on_stdio(tmp_path, protocol):
    line = f'{{"jsonrpc": "2.0", "id": 7, "method": "initialize", "params": {MANY_VALUES}}}\n'
    reply = json.loads(run_cli("serve", write_manifest(tmp_path, MANIFEST), "--protocol", protocol, input=line).stdout)
    assert (reply["id"], "max_json_values" in reply["error"]["message"]) == (7, True)


def test_a_request_that_never_ends_is_closed_but_a_slow_answer_is_not(daemon, upstream):
    head, hold = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\n".encode(), Hold()
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        slow = threads.submit(chat, daemon.url, user(script(hold)))
        wait_until(lambda: upstream.is_holding(hold))
        unfinished = (b"", head, head + b"content-type: application/json\r\ncontent-length: 9\r\n\r\n{")
        for connection in [stack.enter_context(opened(daemon, sent)) for sent in unfinished]:
            assert stack.enter_context(connection.makefile("rb")).read().startswith(b"HTTP/1.1 408")
        upstream.release(hold)
        assert slow.result().status_code == 200


def test_endless_headers_are_refused(daemon):
    with opened(daemon, b"GET /health HTTP/1.1\r\nx: ") as connection:
        with suppress(ConnectionError):
            connection.sendall(b"x" * 200_000)
        assert connection.recv(12) == b"HTTP/1.1 431"


def test_a_full_server_refuses_requests_and_still_answers_probes(daemon, upstream):
    holds = [Hold() for _ in range(8)]
    with ThreadPoolExecutor(8) as threads:
        answers = [threads.submit(chat, daemon.url, user(script(hold))) for hold in holds]
        wait_until(lambda: all(map(upstream.is_holding, holds)))
        refused = chat(daemon.url, user("Hi"))
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "5")
        assert httpx2.get(daemon.url + "/health").status_code == 200
        for hold in holds:
            upstream.release(hold)
        assert [answer.result().status_code for answer in answers] == [200] * 8


def test_idle_connections_make_room(daemon):
    with ExitStack() as stack:
        for _ in range(8):
            idle = stack.enter_context(opened(daemon, b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n"))
            assert idle.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: chat(daemon.url, user("Hi")).status_code == 200)


@pytest.mark.soak
def test_a_low_limit_on_open_files_is_raised_and_runs_beyond_it_are_queued(tmp_path, upstream):
    manifest = MANIFEST.partition("server:")[0] + "    tools: [{type: bash, requires_confirmation: false}]\n"
    port, hold = free_port(), Hold()
    limited = ["/bin/sh", "-c", 'ulimit -Sn 128; ulimit -Hn 300; exec "$@"', "sh", sys.executable]
    serve = ["-m", "agentpool_server.cli", "serve", write_manifest(tmp_path, manifest), "--port", str(port)]
    url = f"http://127.0.0.1:{port}"
    with (
        subprocess.Popen([*limited, *serve, "--protocol", "openai", "--local-admin"], env=child_env()) as process,
        ThreadPoolExecutor(170) as threads,
    ):
        try:
            wait_until(lambda: is_listening(port))
            assert resource.prlimit(process.pid, resource.RLIMIT_NOFILE) == (300, 300)
            assert "128" in chat(url, user(script(Call("bash", command="ulimit -Sn"), Say("{result}")))).text
            answers = [threads.submit(chat, url, user(script(hold))) for _ in range(170)]
            wait_until(lambda: 'status="queued"} 145' in httpx2.get(url + "/metrics").text)
            with ExitStack() as stack:  # silent connections, more than the daemon has files
                for _ in range(400):
                    stack.enter_context(socket.create_connection(("127.0.0.1", port), DEADLINE))
                assert httpx2.get(url + "/readiness", timeout=DEADLINE).status_code == 200
            upstream.release(hold)
            assert {answer.result().status_code for answer in answers} == {200}
        finally:
            process.kill()
