import json

import pytest

from tests.mcp_front.clients import TREE, new_order, refunding
from tests.support.upstream import HttpError, Output, script

CONFORMANCE = "node_modules/@modelcontextprotocol/conformance/dist/index.js"
EVERY_TIME = [("2025-11-25", "server-initialize"), ("2026-07-28", "tools-list")]
NOW_AND_THEN = [
    ("2025-11-25", "server-session-lifecycle"),
    ("2025-11-25", "ping"),
    ("2025-11-25", "tools-list"),
    ("2025-11-25", "server-sse-multiple-streams"),
    ("2025-11-25", "dns-rebinding-protection"),
    ("2026-07-28", "server-sse-multiple-streams"),
    ("2026-07-28", "dns-rebinding-protection"),
    ("2026-07-28", "http-header-validation"),
]


@pytest.mark.parametrize(
    ("client", "version"), [("sdk", "2025-11-25"), ("handshake", "2025-11-25"), ("2026", "2026-07-28")]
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
    ("version", "scenario"), [*EVERY_TIME, *(pytest.param(*case, marks=pytest.mark.soak) for case in NOW_AND_THEN)]
)
def test_a_conformance_scenario_passes(daemon, node, version, scenario):
    done = node(CONFORMANCE, "server", "--url", f"{daemon.url}/mcp", "--scenario", scenario, "--spec-version", version)
    assert " 0 failed, 0 warnings" in done.stdout, done.stdout
