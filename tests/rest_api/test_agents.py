import json
import subprocess
from datetime import datetime
from pathlib import Path

import httpx2
import pytest

from tests.support.daemon import DEADLINE, child_env, run_cli
from tests.support.programs import require
from tests.support.upstream import Call, HttpError, script


def test_agents_are_listed_and_read(api):
    listed = api.everything("/agents")
    assert [agent["name"] for agent in listed] == ["desk", "judge", "patient", "panel"]
    assert api.get("/agents/desk") == listed[0]
    assert listed[0]["description"] == "Answers questions about orders."


def test_a_card_shows_tools_and_output_but_no_secret(api):
    card = api.get("/agents/desk/card")
    assert [tool["name"] for tool in card["tools"]] == ["find_order", "slow_async", "refund"]
    assert (card["model"], card["output_schema"]) == ("desk", None)
    assert "very-secret-key" not in json.dumps(card)
    assert "ok" in api.get("/agents/judge/card")["output_schema"]["properties"]


def test_health_follows_the_last_run(api):
    assert api.get("/agents/patient/health")["status"] == "unknown"
    failed = api.invoke(script(HttpError(401)), agent="patient")
    health = api.get("/agents/patient/health")
    assert (health["status"], health["last_error"]) == ("failing", failed["error"])
    api.invoke("hello", agent="patient")
    health = api.get("/agents/patient/health")
    assert (health["status"], health["recent_runs"]) == ("ok", {"completed": 1, "failed": 1})


def test_the_mean_duration_leaves_out_waiting_for_a_person(api):
    api.post("/agents", 201, name="gated", tools=["refund"])
    [asked] = api.invoke(script(Call("refund", order_id=1)), 202, agent="gated")["approvals"]
    api.post(f"/approvals/{asked['id']}/reject")
    closed, [run] = api.get(f"/approvals/{asked['id']}"), api.get("/agents/gated/executions")["items"]
    waited = datetime.fromisoformat(closed["answered_at"]) - datetime.fromisoformat(closed["created_at"])
    mean = api.get("/agents/gated/statistics")["mean_duration"]
    assert mean == pytest.approx(run["duration"] - waited.total_seconds(), abs=1e-5)
    api.send("DELETE", "/agents/gated", 204)


def test_a_team_and_a_lone_agent_are_drawn_in_mermaid(api):
    team, agent = (api.get(f"/agents/{name}/graph")["mermaid"] for name in ("panel", "desk"))
    assert team.startswith("flowchart") and '"desk"' in team and '"judge"' in team
    assert '"desk"' in agent and "judge" not in agent


def test_me_names_the_caller_and_the_pool(api):
    me = api.get("/me")
    assert (me["user"], me["roles"], me["pool"], me["default_agent"]) == ("local", ["admin"], "shop", "desk")


GUARDED = """
server:
  auth:
    api_keys:
      - {key: key-of-ann, user: ann}
      - {key: key-of-bob, user: bob}
      - {key: key-of-ops, user: ops, roles: [admin]}
agents:
  desk:
    model: scripted
    system_prompt: The word is ${SHOP_TOKEN}.
  remote: {type: a2a, url: "http://me:pw1@127.0.0.1:1/a2a?token=t0k", headers: {X-Team: abc}}
"""


@pytest.mark.soak
def test_with_auth_snippets_work_secrets_are_hidden_and_searches_stay_ones_own(start_daemon):
    require("curl", "the snippets use it")
    daemon = start_daemon(GUARDED, env={"SHOP_TOKEN": "open-sesame"})

    def get(path, user):
        headers = {"authorization": f"Bearer key-of-{user}"}
        return httpx2.get(f"{daemon.url}/api/v1{path}", headers=headers, timeout=DEADLINE, trust_env=False)

    snippets = {item["protocol"]: item["text"] for item in get("/agents/desk/snippets", "ann").json()["items"]}
    assert list(snippets) == ["rest", "openai", "anthropic", "vercel", "agui", "a2a", "mcp", "acp", "opencode"]
    assert json.loads(snippets["mcp"])["mcpServers"]["agentpool"]["url"] == f"{daemon.url}/mcp"
    assert f'api: "{daemon.url}/vercel/desk", headers' in snippets["vercel"]
    for protocol in ("rest", "openai", "anthropic", "agui", "a2a") * 2:
        env = child_env({"AGENTPOOL_KEY": "key-of-ann"})
        done = subprocess.run(snippets[protocol], shell=True, env=env, capture_output=True, text=True, timeout=DEADLINE)
        assert "scripted" in done.stdout, protocol
    assert [len(get("/sessions?q=hello", user).json()["items"]) for user in ("ann", "bob", "ops")] == [10, 0, 10]

    [acp] = [item for item in get("/agents/remote/snippets", "ann").json()["items"] if item["protocol"] == "acp"]
    editor = json.loads(acp["text"])["agent_servers"]["agentpool"]
    assert Path(editor["command"]).is_absolute()
    requests = [("initialize", {"protocolVersion": 1}), ("session/new", {"cwd": str(daemon.folder), "mcpServers": []})]
    lines = [json.dumps({"jsonrpc": "2.0", "id": n, "method": m, "params": p}) for n, (m, p) in enumerate(requests)]
    done = run_cli(*(arg.replace("AGENTPOOL_KEY", "key-of-ops") for arg in editor["args"]), input="\n".join(lines))
    assert '"currentModeId":"remote"' in done.stdout.replace(" ", ""), done.stdout

    assert get("/agents/desk/config", "ann").status_code == 403
    assert "The word is [redacted]." in get("/agents/desk/config", "ops").text
    remote = get("/agents/remote/config", "ops").json()["config"]
    assert remote["url"] == "http://me:[redacted]@127.0.0.1:1/a2a?token=[redacted]"
    assert remote["headers"] == {"X-Team": "[redacted]"}
