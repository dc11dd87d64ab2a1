import json

import httpx2
import pytest
from websockets.sync.client import connect

from tests.security.team import MCP_HEADERS, MCP_HELLO, rpc, starts
from tests.support.daemon import DEADLINE
from tests.support.shop import ledger
from tests.support.upstream import Call, Output, Say, script

HOOK = "http://127.0.0.1:9/hooks/secret-token"
ALERT = {"metric": "error_rate", "operator": "gt", "threshold": 5, "webhook": HOOK}
YEARLY = {"cron": "0 9 29 2 *", "timezone": "Europe/Oslo", "prompt": "Check."}


def test_an_agent_is_created_replaced_and_deleted(ann, upstream):
    name = ann.create(system_prompt="Be brief about ${HOME} and {{ 7 * 7 }}.", tools=["find_order"])
    prompt = script(Call("find_order", order_id=1), Say("{result}"))
    assert ann.invoke(prompt, agent=name)["output"] == "order 1 has shipped"
    first = upstream.requests_for(prompt)[0]
    assert (first.model, first.tools) == ("house", ["find_order"])
    assert first.messages[0]["content"] == "Be brief about ${HOME} and {{ 7 * 7 }}."
    assert (ann.listed()[name]["status"], ann.listed()["desk"]["status"]) == ("active", None)

    ann.send("PUT", f"/agents/{name}", 200, json={"name": name, "model": "other"})
    assert ann.invoke("Hi", agent=name)["output"] == "other says: Hi"
    ann.send("DELETE", f"/agents/{name}", 204)
    ann.invoke("Hi", 404, agent=name)
    ann.send("DELETE", f"/agents/{name}", 404)


@pytest.mark.parametrize("kind", ["stored", "class"])
def test_a_stored_or_a_class_agent_is_served_on_every_protocol_at_once(ann, daemon, kind):
    name = ann.create(description="Says things.") if kind == "stored" else "echo"
    headers = {"authorization": "Bearer key-of-ann"}
    with httpx2.Client(base_url=daemon.url, headers={**headers, "a2a-version": "1.0"}, timeout=DEADLINE) as http:
        for protocol, (path, body) in starts(name, script(Say("stored-reply"))).items():
            response = http.post(path, json=body)
            assert (response.status_code, "stored-reply" in response.text) == (200, True), protocol
        assert name in [model["id"] for model in http.get("/v1/models").json()["data"]]

        hello = http.post("/mcp", json=rpc("initialize", **MCP_HELLO), headers=MCP_HEADERS)
        mcp = {**MCP_HEADERS, **{key: value for key, value in hello.headers.items() if key == "mcp-session-id"}}
        call = rpc("tools/call", name=name, arguments={"prompt": "Hi"})
        assert "house says: Hi" in http.post("/mcp", json=call, headers=mcp).text

        session = http.post("/opencode/session", json={}).json()["id"]
        message = {"agent": name, "parts": [{"type": "text", "text": "Hi"}]}
        assert "house says: Hi" in http.post(f"/opencode/session/{session}/message", json=message).text

        card = f"/a2a/{name}/.well-known/agent-card.json"
        assert http.get(card).json()["description"] == "Says things."
        statuses = {http.get(card, headers={"authorization": key}).status_code for key in ("", "Bearer key-of-rival")}
        assert statuses == {404 if kind == "stored" else 200}

    with connect(f"ws://127.0.0.1:{daemon.port}/acp", additional_headers=headers, proxy=None) as socket:
        heard = []

        def ask(method, **params):
            socket.send(json.dumps(rpc(method, **params)))
            while "id" not in (message := json.loads(socket.recv(DEADLINE))):
                heard.append(message)
            return message["result"]

        ask("initialize", protocolVersion=1)
        session = ask("session/new", cwd=str(daemon.folder), mcpServers=[])["sessionId"]
        ask("session/set_mode", sessionId=session, modeId=name)
        ask("session/prompt", sessionId=session, prompt=[{"type": "text", "text": script(Say("stored-reply"))}])
    assert "stored-reply" in json.dumps(heard)
    assert {run["origin"] for run in ann.get("/runs", agent=name)["items"]} >= {"acp", "mcp", "opencode"}


def test_a_manifests_agent_can_delegate_to_it(ann):
    name = ann.create(model="other")
    prompt = script(Call("delegate", agent=name, prompt="Hi"), Say("{result}"))
    assert ann.invoke(prompt)["output"] == "other says: Hi"


def test_two_workspaces_use_one_name_and_see_nothing_of_each_other(ann, as_user):
    rival, name = as_user("rival"), ann.create(model="house")
    assert name not in rival.listed()
    for method, path in (("GET", "/definition"), ("DELETE", "")):
        rival.send(method, f"/agents/{name}{path}", 404)
    rival.create(name=name, model="other")
    assert [api.invoke("Hi", agent=name)["output"] for api in (ann, rival)] == ["house says: Hi", "other says: Hi"]
    assert "already has" in as_user("bob").create(409, name=name)


def test_colleagues_may_use_it_and_only_its_creator_or_an_admin_may_change_it(ann, as_user):
    bob, boss, name = as_user("bob"), as_user("boss"), ann.create(status="draft")
    path = f"/agents/{name}"
    assert [name in api.listed() for api in (ann, boss, bob)] == [True, True, False]
    bob.invoke("Hi", 404, agent=name)
    bob.get(f"{path}/definition", 404)

    assert boss.send("PATCH", path, 200, json={"status": "active"}).json()["owner"] == "ann"
    assert bob.invoke("Hi", agent=name)["output"] == "house says: Hi"
    assert name not in as_user("site").listed()
    bob.get(f"{path}/definition", 403)
    for method, body in (("PUT", {"name": name}), ("PATCH", {"status": "paused"}), ("DELETE", None)):
        bob.send(method, path, 403, json=body)
    assert "tools.0" in boss.send("PUT", path, 403, json={"name": name, "tools": ["erase"]}).json()["detail"]


def test_not_everyone_may_make_agents_and_no_one_may_change_the_manifests(ann, as_user):
    assert "permission level standard" in as_user("guest").create(403)
    assert "limited to some agents" in as_user("site").create(403)
    assert "tools.1: purge needs" in ann.create(403, tools=["refund", "purge"])
    assert "manifest" in ann.create(409, name="desk")
    as_user("boss").send("DELETE", "/agents/desk", 409)


def test_a_model_is_for_callers_of_its_level_and_the_default_is_the_first_of_theirs(ann, as_user, daemon):
    boss, name = as_user("boss"), ann.create()
    assert ann.create(403, model="large").startswith("model: The model large needs the permission level admin")
    boss.send("PUT", f"/agents/{name}", 403, json={"name": name, "model": "large"})
    assert [ann.invoke("Hi", agent=each)["output"] for each in (name, boss.create())] == [
        "house says: Hi",
        "large says: Hi",
    ]
    offered = [api.http.get(f"{daemon.url}/opencode/config/providers").json()["providers"][0] for api in (ann, boss)]
    assert ["large" in provider["models"] for provider in offered] == [False, True]


@pytest.mark.parametrize(
    ("definition", "named"),
    [
        ({"name": "../x"}, "name:"),
        ({"status": "on"}, "status:"),
        ({"model": "costly"}, "model:"),
        ({"model": "openai:gpt-5"}, "model:"),
        ({"model": {"identifier": "openai:x", "base_url": HOOK}}, "model:"),
        ({"tools": ["find_ordr"]}, "tools.0: the catalogue has no tool 'find_ordr'; did you mean 'find_order'?"),
        ({"tools": ["shop.refund"]}, "tools.0:"),
        ({"tools": [{"import_path": "shop.refund"}]}, "tools.0:"),
        ({"mcp_servers": [{"command": "true"}]}, "mcp_servers:"),
        ({"schedule": {**YEARLY, "cron": "61 * * * *"}}, "schedule.cron:"),
        ({"schedule": {**YEARLY, "cron": "* * * * * *"}}, "schedule.cron: its ticks must be at least 2 s apart"),
        ({"schedule": {**YEARLY, "timezone": "Europe/Olso"}}, "schedule.timezone:"),
        ({"schedule": {**YEARLY, "template": "{{ 1 }}"}}, "schedule.template:"),
        ({"alert": {**ALERT, "metric": "error rate"}}, "alert.metric:"),
        ({"alert": ALERT, "output": {"errors": "number"}}, "alert.metric: the answer has no field"),
        ({"alert": ALERT, "output": {"error_rate": "text"}}, "alert.metric: the field 'error_rate' is not a number"),
        ({"alert": {**ALERT, "operator": ">"}}, "alert.operator:"),
        ({"alert": {**ALERT, "webhook": None}}, "alert.webhook:"),
        ({"alert": {**ALERT, "webhook": HOOK + "${UPSTREAM_URL}"}}, "alert.webhook:"),
        ({"notify": {"webhook": HOOK}}, "notify:"),
    ],
)
def test_a_mistake_is_refused_naming_its_field(ann, definition, named):
    assert ann.create(400, **{"name": "mistaken", **definition}).startswith(named)
    assert "mistaken" not in ann.listed()


def test_a_webhook_is_never_shown_and_outlasts_an_edit(ann):
    name = ann.create(alert=ALERT, schedule=YEARLY)
    saved = ann.get(f"/agents/{name}/definition")
    assert "secret-token" not in json.dumps(saved)
    assert saved["schedule_label"].endswith("(Europe/Oslo)")
    edited = ann.send("PUT", f"/agents/{name}", 200, json={**saved["agent"], "description": "New."}).json()
    assert (edited["agent"]["description"], edited["missing"]) == ("New.", [])
    assert edited["created_at"] == saved["created_at"]


def test_its_status_is_the_schedulers_own_pause(ann):
    name = ann.create(schedule=YEARLY, status="draft")

    def state():
        (trigger,) = ann.get(f"/agents/{name}/triggers")["items"]
        assert ann.get(f"/agents/{name}/definition")["agent"]["status"] == ann.get(f"/agents/{name}")["status"]
        return ann.listed()[name]["status"], trigger["next_run"] is not None

    assert state() == ("draft", False)
    for status in ("active", "paused"):
        ann.send("PATCH", f"/agents/{name}", 200, json={"status": status})
        assert state() == (status, status == "active")
    assert ann.invoke("Hi", agent=name)["status"] == "completed"
    ann.post(f"/agents/{name}/resume")
    assert state() == ("active", True)


def test_a_catalogued_gate_holds_and_bad_arguments_go_back_to_the_model(ann, daemon, upstream):
    name = ann.create(tools=["refund"], output={"ok": "boolean"})
    prompt = script(Call("refund", order_id="soon"), Call("refund", order_id=41), Output({"ok": True}))
    (approval,) = ann.invoke(prompt, 202, agent=name)["approvals"]
    assert "valid integer" in upstream.requests_for(prompt)[1].results[0]
    assert "refund 41" not in ledger(daemon.folder)
    assert ann.post(f"/approvals/{approval['id']}/approve")["output"] == {"ok": True}
    assert ledger(daemon.folder).count("refund 41") == 1
