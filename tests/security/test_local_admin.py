"""Who is an admin of a daemon without `server.auth`, also behind a proxy that leaves no trace."""

import json
import os
import pty
import re
import select
import socket
import socketserver
import stat
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import httpx2
import pytest
from playwright.sync_api import expect

from tests.protocols.studio.elsewhere import browser, visit, window  # noqa: F401
from tests.security.team import rpc
from tests.support.daemon import DEADLINE, FORKS, STATE_HOME, child_env, run_cli, write_manifest

MANIFEST = """
server: {local_user: {roles: [finance, admin]}}
agents:
  desk:
    model: {type: scripted, rules: [{match: refund, call: {tool: refund, arguments: {order_id: 7}}}, {reply: Hello}]}
    tools: [{import_path: shop.refund, approver_role: finance}]
"""
DEFAULTS = {"AGENTPOOL_LOCAL_ADMIN": "0"}
CONFIG = "/api/v1/agents/desk/config"


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon(MANIFEST, env=DEFAULTS)


def key_file(daemon):
    return STATE_HOME / "agentpool" / "admin-keys" / f"127.0.0.1-{daemon.port}"


def get(url, key=None):
    return httpx2.get(url, headers=key and {"authorization": f"Bearer {key}"}, timeout=DEADLINE)


@contextmanager
def tcp_proxy(port):
    class Forward(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as target:
                peers = {self.request: target, target: self.request}
                while data := (ready := select.select(peers, [], [])[0][0]).recv(2**16):
                    peers[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forward) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


@pytest.fixture
def terminal_output(tmp_path):
    """Run `agentpool serve` on a pseudo-terminal, and yield what it prints on startup."""
    config = write_manifest(tmp_path, MANIFEST)
    screen, terminal = pty.openpty()
    args = ["serve", str(config), "--port", "0", "--protocol", "studio"]
    env = child_env(DEFAULTS)
    process = FORKS.start(args, env=env, cwd=config.parent, stdin=terminal, stdout=terminal, stderr=terminal)
    os.close(terminal)
    try:
        printed = b""
        while b"Database:" not in printed:
            assert select.select([screen], [], [], DEADLINE)[0], printed
            printed += os.read(screen, 2**16)
        yield printed.decode()
    finally:
        process.terminate()
        process.wait(DEADLINE)
        os.close(screen)


def test_a_proxy_that_sets_no_header_makes_no_admins(daemon):
    with tcp_proxy(daemon.port) as url:
        assert "admin" not in get(f"{url}/api/v1/me").json()["roles"]
        assert [get(url + CONFIG, key).status_code for key in (None, "unused")] == [403, 403]


def test_the_local_users_approver_role_takes_the_admin_key(daemon):
    with tcp_proxy(daemon.port) as url, httpx2.Client(base_url=f"{url}/api/v1", timeout=DEADLINE) as http:
        (approval,) = http.post("/agents/desk/invoke", json={"input": "A refund, please"}).json()["approvals"]
        path = f"/approvals/{approval['id']}/approve"
        assert http.post(path).status_code == 403
        approved = http.post(path, headers={"x-api-key": key_file(daemon).read_text()})
    assert approved.json()["status"] == "completed"


@pytest.mark.parametrize(("version", "user"), [("1.0", "anonymous"), ("1.1", "local")])
def test_an_http_1_0_caller_is_anonymous_because_nginx_proxies_that_way(daemon, version, user):
    request = f"GET /api/v1/me HTTP/{version}\r\nHost: 127.0.0.1:{daemon.port}\r\nConnection: close\r\n\r\n"
    with socket.create_connection(("127.0.0.1", daemon.port), DEADLINE) as connection:
        connection.sendall(request.encode())
        with connection.makefile("rb") as response:
            body = response.read().partition(b"\r\n\r\n")[2]
    assert json.loads(body)["user"] == user


def test_a_chat_and_the_metrics_on_loopback_need_no_key(daemon):
    body = {"model": "desk", "messages": [{"role": "user", "content": "Hi"}]}
    assert httpx2.post(f"{daemon.url}/v1/chat/completions", json=body, timeout=DEADLINE).status_code == 200
    me = get(f"{daemon.url}/api/v1/me").json()
    assert (me["user"], me["roles"]) == ("local", [])
    assert get(f"{daemon.url}/metrics").status_code == 200


def test_the_admin_key_is_only_in_a_file_of_the_daemons_user(daemon):
    key = key_file(daemon).read_text()
    assert get(daemon.url + CONFIG, key).status_code == 200
    assert stat.S_IMODE(key_file(daemon).stat().st_mode) == 0o600
    assert str(key_file(daemon)) in daemon.log
    assert key not in daemon.log


@pytest.mark.slow
def test_attach_finds_the_admin_key(daemon, tmp_path):
    opening = rpc("session/new", cwd=str(tmp_path), mcpServers=[]) | {"id": 2}
    lines = f"{json.dumps(rpc('initialize', protocolVersion=1))}\n{json.dumps(opening)}\n"

    def answer(**env):
        replies = map(json.loads, run_cli("attach", daemon.url, input=lines, env=env).stdout.splitlines())
        return next(reply for reply in replies if reply.get("id") == 2)

    assert "sessionId" in answer()["result"]
    assert "Only an admin" in answer(XDG_STATE_HOME=str(tmp_path))["error"]["message"]


@pytest.mark.soak
def test_workers_share_a_key_that_ends_with_the_daemon(start_daemon):
    daemon = start_daemon(MANIFEST, "--workers", 2, "--protocol", "rest", env=DEFAULTS)
    key = key_file(daemon).read_text()
    assert {get(daemon.url + CONFIG, key).status_code for _ in range(10)} == {200}
    daemon.terminate()
    assert not key_file(daemon).exists()


def test_a_flag_makes_every_loopback_caller_an_admin(start_daemon):
    daemon = start_daemon(MANIFEST, "--local-admin", "--protocol", "rest", env=DEFAULTS)
    assert get(daemon.url + CONFIG).status_code == 200


@pytest.mark.soak
def test_serve_on_a_terminal_prints_a_studio_link_that_signs_in_as_the_admin(terminal_output, visit):  # noqa: F811
    link, url = re.search(r"Studio as an admin: ((\S+)/studio/#key=\S+)", terminal_output).groups()
    page = visit(SimpleNamespace(url=url), "/agents/desk/config")
    expect(page.get_by_text("This takes an admin")).to_be_visible()
    page.goto("about:blank")
    page.goto(link)
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()
    assert "key=" not in page.url
    page.goto(f"{url}/studio/#/agents/desk/config")
    expect(page.get_by_text("As the manifest sets it")).to_be_visible()
