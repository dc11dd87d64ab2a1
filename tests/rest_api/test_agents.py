import json

from tests.support.upstream import HttpError, script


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


def test_a_team_and_a_lone_agent_are_drawn_in_mermaid(api):
    team, agent = (api.get(f"/agents/{name}/graph")["mermaid"] for name in ("panel", "desk"))
    assert team.startswith("flowchart") and '"desk"' in team and '"judge"' in team
    assert '"desk"' in agent and "judge" not in agent
