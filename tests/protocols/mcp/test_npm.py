import json

import pytest

from tests.protocols.mcp.clients import TREE, new_order, refunding
from tests.support.upstream import HttpError, Output, script

pytestmark = pytest.mark.slow

CONFORMANCE = "node_modules/@modelcontextprotocol/conformance/dist/index.js"
DEFAULT_SCENARIOS = [("2026-07-28", "tools-list")]
SOAK_SCENARIOS = [
    ("2025-11-25", "server-initialize"),
    ("2025-11-25", "server-session-lifecycle"),
    ("2025-11-25", "ping"),
    ("2025-11-25", "tools-list"),
    ("2025-11-25", "server-sse-multiple-streams"),
    ("2025-11-25", "dns-rebinding-protection"),
    ("2026-07-28", "server-sse-multiple-streams"),
    ("2026-07-28", "dns-rebinding-protection"),
    ("2026-07-28", "http-header-validation"),
    ("2026-07-28", "caching"),
    *((version, name) for version in ("2025-11-25", "2026-07-28") for name in ("prompts-list", "resources-list")),
]
# These need a tool that cannot work unless the client offers sampling. An agent has its own model, and never asks.
NEED_SAMPLING = ["sep-2575-server-rejects-undeclared-capability", "sep-2575-missing-capability-http-400"]
SUITES_TOOLS = """
agents:
  test_streaming_elicitation: {model: scripted}
  test_logging_tool: {model: scripted}
"""


@pytest.mark.sample()
@pytest.mark.parametrize(
    ("client", "version"),
    [("sdk", "2025-11-25"), pytest.param("handshake", "2025-11-25", marks=pytest.mark.soak), ("2026", "2026-07-28")],
)
def test_an_npm_client_works_without_a_warning(daemon, node, client, version):
    calls = [
        {"name": "relay", "arguments": refunding(order := new_order())},
        {"name": "botanist", "arguments": {"prompt": script(Output(TREE))}},
        {"name": "botanist", "arguments": {"prompt": script(HttpError(400))}},
    ]
    done = node("mcp.mjs", client, f"{daemon.url}/mcp", json.dumps(calls))
    seen = json.loads(done.stdout)
    assert (done.stderr, seen["version"], seen["tools"]) == ("", version, ["desk", "botanist", "relay"])
    assert [str(order) in question for question in seen["asked"]] == [True]
    outcomes = [(result["isError"], result["structuredContent"].get("output")) for result in seen["results"]]
    assert outcomes == [(False, f"refunded order {order}"), (False, TREE), (True, None)]


@pytest.mark.parametrize(
    ("version", "scenario"),
    [*DEFAULT_SCENARIOS, *(pytest.param(*case, marks=pytest.mark.soak) for case in SOAK_SCENARIOS)],
)
def test_a_conformance_scenario_passes(daemon, node, version, scenario):
    done = node(CONFORMANCE, "server", "--url", f"{daemon.url}/mcp", "--scenario", scenario, "--spec-version", version)
    assert " 0 failed, 0 warnings" in done.stdout, done.stdout


@pytest.mark.soak
def test_the_stateless_scenario_passes_as_far_as_it_applies(start_daemon, node, tmp_path):
    daemon = start_daemon(SUITES_TOOLS, "--protocol", "mcp")
    expected = tmp_path / "expected.yml"
    expected.write_text(json.dumps({"server": [f"server-stateless:{check}" for check in NEED_SAMPLING]}))
    chosen = ["--scenario", "server-stateless", "--spec-version", "2026-07-28", "--expected-failures", expected]
    done = node(CONFORMANCE, "server", "--url", f"{daemon.url}/mcp", *chosen)
    assert "23/25, 2 failed, 0 warnings" in done.stdout, done.stdout
