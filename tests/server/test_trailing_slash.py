"""A trailing slash is served in place, since a redirect would lose the scheme of a proxy with TLS."""

import re

import httpx2
import pytest

from agentpool import AgentPool
from agentpool_server import create_app
from tests.security.team import KEYS, MCP_HEADERS, MCP_HELLO, bearer, rpc, starts
from tests.support.daemon import DEADLINE, write_manifest

MANIFEST = f"server: {{auth: {{api_keys: [{{key: {KEYS['ann']}, user: ann}}]}}}}"
API = """
from starlette.responses import PlainTextResponse
from starlette.routing import Route

routes = [Route(path, lambda request: PlainTextResponse("own")) for path in ("/bare", "/slashed/")]
"""


@pytest.fixture(scope="module")
def daemon(start_module_daemon, tmp_path_factory):
    files = {"desk/agent.yml": "model: scripted", "desk/api.py": API}
    return start_module_daemon(write_manifest(tmp_path_factory.mktemp("slashes"), MANIFEST, files).parent)


@pytest.fixture(scope="module")
def http(daemon):
    with httpx2.Client(base_url=daemon.url, headers=bearer("ann"), timeout=DEADLINE) as http:
        yield http


def test_each_protocol_is_served_with_a_trailing_slash(http):
    assert http.post("/mcp/", json=rpc("initialize", **MCP_HELLO), headers=MCP_HEADERS).status_code == 200
    assert [http.get(path).status_code for path in ("/v1/models/", "/opencode/session/", "/studio/")] == [200] * 3
    for path, body in starts("desk", "Hi").values():
        assert http.post(f"{path}/", json=body, headers={"a2a-version": "1.0"}).status_code == 200, path


@pytest.mark.parametrize("path", ["bare", "bare/", "slashed", "slashed/"])
def test_an_agents_own_routes_are_served_either_way(http, path):
    assert http.get(f"/api/v1/agents/desk/{path}").text == "own"


def test_a_slash_changes_nothing_about_who_needs_a_credential(daemon):
    statuses = [httpx2.get(daemon.url + path, timeout=DEADLINE).status_code for path in ("/health/", "/v1/models/")]
    assert statuses == [200, 401]


def test_no_route_redirects_for_a_trailing_slash(http):
    routes = create_app(AgentPool({"agents": {"desk": {"model": "scripted"}}}, db="memory")).routes
    paths = {re.sub(r"\{.*?\}", "desk", route.path).rstrip("/") for route in routes}
    assert len(paths) > 50
    assert [path for path in sorted(paths) if http.options(f"{path}/").is_redirect] == []
