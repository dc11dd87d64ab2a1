"""The command line sees every workspace."""

import json

import httpx2
import pytest

from tests.support import shop
from tests.support.daemon import run_cli
from tests.support.upstream import Call, Say, script

MANIFEST = """
agents:
  desk:
    model: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: x}
    tools: [{import_path: shop.refund, requires_confirmation: true}]
server:
  auth:
    api_keys:
      - {key: the-key-of-north, user: ann, workspace: north}
      - {key: the-key-of-south, user: bob, workspace: south}
"""


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(MANIFEST, "--protocol", "rest")


def post(daemon, workspace, path, **body):
    headers = {"Authorization": f"Bearer the-key-of-{workspace}"}
    return httpx2.post(f"{daemon.url}/api/v1/{path}", json=body, headers=headers, timeout=60).raise_for_status().json()


def output(*args):
    done = run_cli(*args)
    assert done.returncode == 0, done.stderr
    return done.stdout


def workspaces(*args):
    return [item["workspace"] for item in json.loads(output(*args, "--json"))]


def test_approvals_of_every_workspace_are_listed_and_answered(daemon):
    for number, name in enumerate(["north", "south"]):
        run = post(daemon, name, "agents/desk/invoke", input=script(Call("refund", order_id=number), Say("{result}")))
    assert workspaces("approvals", daemon.config) == ["north", "south"]
    [line] = output("approvals", daemon.config, "--workspace", "south").splitlines()
    assert line.startswith("south")
    assert output("approvals", "approve", daemon.config, run["approvals"][0]["id"]) == "refunded order 1\n"
    assert (shop.ledger(daemon.folder), workspaces("approvals", daemon.config)) == (["refund 1"], ["north"])


@pytest.mark.slow
def test_sessions_of_every_workspace_are_listed_read_continued_and_deleted(daemon):
    config = daemon.config
    north, _ = (post(daemon, name, "agents/desk/invoke", input=name, session_id="s") for name in ("north", "south"))
    assert workspaces("sessions", config) == ["south", "north"]
    assert output("sessions", config).startswith("WORKSPACE")
    ambiguous = run_cli("sessions", "delete", config, "s")
    assert (ambiguous.returncode, north["session_id"] in ambiguous.stderr) == (2, True)
    assert "desk says: south" in output("sessions", "show", config, "s", "--workspace", "south")
    output("run", config, "desk", "again", "--session", north["session_id"])
    assert "desk says: again" in output("sessions", "show", config, "s", "--workspace", "north")
    copy = output("sessions", "fork", config, north["session_id"]).strip()
    output("sessions", "delete", config, north["session_id"])
    [left] = json.loads(output("sessions", config, "--workspace", "north", "--json"))
    assert left["id"] == copy


@pytest.mark.soak
def test_feedback_of_every_workspace_is_listed_totalled_and_exported(daemon):
    for name in "north", "south":
        post(daemon, name, "feedback", run_id=post(daemon, name, "agents/desk/invoke", input=name)["run_id"], rating=5)
    assert workspaces("feedback", daemon.config) == ["south", "north"]
    assert workspaces("feedback", "totals", daemon.config) == ["north", "south"]
    [case] = output("feedback", "export", daemon.config, "--workspace", "south").splitlines()
    assert json.loads(case)["input"] == "south"
