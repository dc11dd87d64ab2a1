import base64
import hmac
import json
import time
from contextlib import closing

import pytest

from tests.automation.pools import checked, ended, served
from tests.rest_api.client import Api
from tests.support.daemon import wait_until
from tests.support.shop import ledger, release
from tests.support.upstream import Call, HttpError, Output, Say, script

KEY = b"a key of some length"
MANIFEST = f"""
model_variants:
  house: {{identifier: "openai:desk", base_url: "${{UPSTREAM_URL}}", api_key: none}}
responses:
  Errors: {{response_schema: {{type: inline, fields: {{error_rate: {{type: float}}}}}}}}
server: {{drain_timeout: 0}}
agents:
  monitor:
    model: house
    output_type: Errors
    tools: [shop.find_order]
    triggers:
      - {{type: time, schedule: "${{CRON:-0 0 1 1 *}}", timezone: Europe/Oslo, prompt: "${{PROMPT:-Check.}}"}}
    alerts:
      - {{metric: error_rate, operator: gt, threshold: 5, webhook: "${{HOOKS}}/alerts", format: discord}}
  desk:
    model: house
    tools: [shop.find_order, {{import_path: shop.refund, requires_confirmation: true}}]
    triggers:
      - type: webhook
        name: orders
        secret: whsec_{base64.b64encode(KEY).decode()}
        template: "{{{{ payload.say }}}}"
        notify: {{webhook: "${{HOOKS}}/approvals"}}
      - {{type: webhook, name: pushes, secret: github-secret, signature: github}}
  clerk: {{model: house, tools: [shop.find_order]}}
teams:
  office: {{mode: sequential, members: [clerk]}}
"""
ORDERS = "/agents/desk/webhooks/orders"


@pytest.fixture(scope="module")
def api(start_module_daemon, module_receiver):
    with closing(Api(start_module_daemon(MANIFEST, "--protocol", "rest", env={"HOOKS": module_receiver.url}))) as api:
        yield api


def signed(delivery, payload, key=KEY, age=0):
    body, stamp = json.dumps(payload), str(int(time.time()) - age)
    signature = base64.b64encode(hmac.digest(key, f"{delivery}.{stamp}.{body}".encode(), "sha256")).decode()
    headers = {"webhook-id": delivery, "webhook-timestamp": stamp, "webhook-signature": f"v1,b2xk v1,{signature}"}
    return {"content": body, "headers": headers}


def delivered(api):
    found = api.get("/agents/monitor/executions", triggered=True)["items"]
    return [each for each in found if each["alerts"] and each["alerts"][0]["delivery"] == "sent"]


def test_a_trigger_by_hand_is_an_execution_with_its_alert(api, module_receiver):
    prompt = script(Call("find_order", order_id=1), Output({"error_rate": 7.5}))
    run = api.post("/agents/monitor/trigger", headers={"idempotency-key": "k"}, input=prompt)
    assert api.post("/agents/monitor/trigger", headers={"idempotency-key": "k"}, input=prompt) == run
    (execution,) = wait_until(lambda: delivered(api))
    assert (execution["run_id"], execution["trigger"], execution["status"]) == (run["run_id"], "time", "completed")
    assert (execution["tools"], execution["output"]) == ({"find_order": 1}, {"error_rate": 7.5})
    assert execution["alert_fired"] and execution["alerts"][0]["value"] == 7.5 and execution["duration"] > 0
    (post,) = module_receiver.posts["alerts"]
    assert post.body["content"].startswith(r"monitor: error\_rate is 7.5, which is above 5.")
    (trigger,) = api.get("/agents/monitor/triggers")["items"]
    assert trigger["label"] == "At 00:00 on January 1 (Europe/Oslo)" and "-12-31T23:00:00" in trigger["next_run"]
    assert api.get("/agents/monitor/statistics")["next_run"] == trigger["next_run"]


def test_any_node_has_statistics_and_executions(api):
    assert api.get("/agents/office/statistics")["success_rate"] is None
    for prompt in (script(HttpError(400)), "a", "b", script(Call("find_order", order_id=1), Say("done"))):
        api.invoke(prompt, agent="office")
    found, statistics = api.everything("/agents/office/executions"), api.get("/agents/office/statistics")
    assert [each["status"] for each in found] == ["completed"] * 3 + ["failed"]
    assert (found[0]["tools"], found[3]["error"]["code"]) == ({"find_order": 1}, "model_refused")
    assert (statistics["runs"], statistics["success_rate"], statistics["next_run"]) == (4, 0.75, None)
    assert statistics["mean_duration"] == pytest.approx(sum(each["duration"] for each in found) / 4)
    assert api.get("/agents/office/executions", triggered=True)["items"] == []


def test_a_trigger_that_makes_no_sense_is_refused(api):
    assert "input" in api.post("/agents/clerk/trigger", 400)["detail"]
    assert "It has: time" in api.post("/agents/monitor/trigger", 400, trigger="tim")["detail"]
    api.post("/agents/monitor/trigger", 400, input=" ")
    api.post("/agents/clerk/pause", 409)


def test_a_signed_request_fires_once_and_its_approval_is_announced(api, module_receiver):
    request = signed("refund", {"say": script(Call("refund", order_id=7), Say("done"))})
    fired = api.send("POST", ORDERS, 202, **request).json()
    assert api.send("POST", ORDERS, 202, **request).json() == fired
    (notice,) = wait_until(lambda: module_receiver.posts["approvals"])
    (approval,) = api.get("/approvals")["items"]
    assert (notice.body["interrupt_id"], notice.body["run_id"]) == (approval["id"], fired["run_id"])
    assert api.post(f"/approvals/{approval['id']}/approve")["output"] == "done"
    assert (ledger(api.daemon.folder), len(module_receiver.posts["approvals"])) == (["refund 7"], 1)


def test_a_request_that_is_not_well_signed_or_does_not_fit_fires_nothing(api):
    before, say = api.get("/agents/desk/statistics")["runs"], {"say": "hi"}
    changed = {**signed("a", say), "content": '{"say": "no"}'}
    for request in ({"json": say}, changed, signed("a", say, key=b"wrong"), signed("a", say, age=600)):
        api.send("POST", ORDERS, 401, **request)
    assert "template" in api.send("POST", ORDERS, 400, **signed("a", {})).json()["detail"]
    assert api.post("/agents/desk/pause")["items"][0]["paused"]
    assert api.send("POST", ORDERS, 202, **signed("a", say)).json()["status"] == "skipped"
    assert not api.post("/agents/desk/resume")["items"][0]["paused"]
    assert api.get("/agents/desk/statistics")["runs"] == before


def test_githubs_signature_is_understood(api):
    headers = {"x-hub-signature-256": "sha256=" + hmac.new(b"github-secret", b'{"ref":"main"}', "sha256").hexdigest()}
    fired = api.send("POST", "/agents/desk/webhooks/pushes", 202, content=b'{"ref":"main"}', headers=headers).json()
    assert wait_until(lambda: api.get(f"/runs/{fired['run_id']}")["output"]) == 'desk says: {"ref": "main"}'


@pytest.mark.soak
async def test_a_scheduled_alert_arrives_once_though_its_replica_is_killed(
    start_daemon, receiver, postgres, monkeypatch, caplog
):
    prompt = script(Call("slow_async", key="check"), Output({"error_rate": 9}))
    source = MANIFEST.replace("[shop.find_order]", "[{import_path: shop.slow_async, idempotent: true}]", 1)
    db, env = postgres.new_database(), {"HOOKS": receiver.url, "CRON": "*/2 * * * * *", "PROMPT": prompt}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    first = start_daemon(source, "--protocol", "rest", "--db", db, env=env)
    wait_until(lambda: ledger(first.folder))
    async with served(first.config, db) as survivor:
        first.kill()
        release(first.folder, "check")
        found = [await checked(survivor, each.run_id) for each in await ended(survivor, 2)]
    assert [(each.status, each.alerts[0].delivery) for each in found[:2]] == [
        ("completed", "sent"),
        ("completed", "cooldown"),
    ]
    assert len(receiver.posts["alerts"]) == 1
    assert receiver.url not in first.log + caplog.text
