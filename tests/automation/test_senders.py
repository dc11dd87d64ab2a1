"""Webhooks as GitHub, Svix, Slack and Stripe send them, and the rights of the runs that they start."""

import base64
import hmac
import json
import time
from contextlib import closing
from urllib.parse import urlencode

import pytest

from tests.rest_api.client import Api
from tests.support.daemon import wait_until
from tests.support.upstream import Call, Say, script

SECRET = "whsec_" + base64.b64encode(b"a key of some length").decode()
FORM = {"content-type": "application/x-www-form-urlencoded"}
MANIFEST = f"""
server:
  drain_timeout: 0
  auth: {{api_keys: [{{key: key-of-boss, user: boss, roles: [admin]}}]}}
agents:
  desk:
    model: {{identifier: "openai:desk", base_url: "${{UPSTREAM_URL}}", api_key: none}}
    tools: [{{import_path: shop.refund, permission_level: admin}}]
    triggers:
      - {{type: webhook, name: svix, secret: &secret "{SECRET}", template: &say "{{{{ payload.text }}}}"}}
      - {{type: webhook, name: github, signature: github, secret: *secret, template: *say}}
      - {{type: webhook, name: slack, signature: slack, secret: *secret, template: *say}}
      - {{type: webhook, name: stripe, signature: stripe, secret: *secret, template: *say}}
      - {{type: webhook, name: trusted, signature: github, secret: *secret, template: *say, roles: [admin, finance]}}
      - {{type: file, paths: [inbox], debounce: 0, template: "${{FILE_PROMPT}}"}}
"""
REFUND = script(Call("refund", order_id=7), Say("{result}"))


@pytest.fixture(scope="module")
def api(start_module_daemon):
    daemon = start_module_daemon(
        MANIFEST, "--protocol", "rest", env={"FILE_PROMPT": f"{{% raw %}}{REFUND}{{% endraw %}}"}
    )
    with closing(Api(daemon, {"authorization": "Bearer key-of-boss"})) as api:
        yield api


def signed(sender, body, age=0):
    stamp = str(int(time.time()) - age)

    def digest(text):
        return hmac.new(SECRET.encode(), text.encode(), "sha256").hexdigest()

    if sender == "svix":
        signature = base64.b64encode(hmac.digest(b"a key of some length", f"m1.{stamp}.{body}".encode(), "sha256"))
        return {"svix-id": "m1", "svix-timestamp": stamp, "svix-signature": f"v1,{signature.decode()}"}
    if sender == "slack":
        return {"x-slack-request-timestamp": stamp, "x-slack-signature": "v0=" + digest(f"v0:{stamp}:{body}")}
    if sender == "stripe":
        return {"stripe-signature": f"t={stamp},v1={'0' * 64},v1={digest(f'{stamp}.{body}')},v0=00"}
    return {"x-hub-signature-256": "sha256=" + digest(body)}


def deliver(api, sender, body, expect=202, headers=None, age=0):
    headers = {**signed(sender, body, age), **(headers or {})}
    response = api.http.post(f"/agents/desk/webhooks/{sender}", content=body, headers=headers)
    assert response.status_code == expect, response.text
    return response


def output(api, response):
    return wait_until(lambda: api.get(f"/runs/{response.json()['run_id']}")["output"])


def count(api):
    return api.get("/agents/desk/statistics")["runs"]


@pytest.mark.parametrize("sender", ["svix", "slack", "stripe"])
def test_a_signed_event_fires_once_and_a_stale_or_altered_one_never(api, sender):
    event = {"id": "evt_1", "event_id": "Ev1", "text": sender}
    body, before = json.dumps(event), count(api)
    deliver(api, sender, body, 401, age=600)
    deliver(api, sender, body + " ", 401, signed(sender, body))
    first = deliver(api, sender, body)
    assert output(api, first) == f"desk says: {sender}"
    assert deliver(api, sender, json.dumps({**event, "pending_webhooks": 1}), age=9).json() == first.json()
    assert count(api) == before + 1


def test_githubs_form_encoding_gives_the_same_payload_as_its_json(api):
    body = urlencode({"payload": json.dumps({"text": "a+b & ü"})})
    assert output(api, deliver(api, "github", body, headers=FORM)) == "desk says: a+b & ü"


def test_a_slack_command_is_acknowledged_as_slack_expects(api):
    assert deliver(api, "slack", urlencode({"command": "/desk", "text": "order 8"}), 200, FORM).content == b""
    assert api.get("/agents/desk/executions")["items"][0]["prompt"] == "order 8"


def test_a_handshake_is_acknowledged_and_starts_nothing(api):
    before, ping = count(api), json.dumps({"zen": "Keep it simple.", "hook_id": 1})
    for body in (ping, urlencode({"payload": ping})):
        assert deliver(api, "github", body, headers={"x-github-event": "ping"}).json()["status"] == "skipped"
    verification = json.dumps({"type": "url_verification", "challenge": "abc"})
    deliver(api, "slack", verification, 401, age=600)
    assert deliver(api, "slack", verification, 200).json() == {"challenge": "abc"}
    deliver(api, "slack", "ssl_check=1&token=x", 200, FORM)
    assert deliver(api, "stripe", json.dumps({"type": "v2.core.event_destination.ping"})).json()["run_id"] is None
    assert count(api) == before


def test_a_webhooks_run_is_an_admins_only_if_the_trigger_says_so(api):
    body = json.dumps({"text": REFUND})
    assert "refunded" not in output(api, deliver(api, "github", body))
    assert output(api, deliver(api, "trusted", body)) == "refunded order 7"


def test_a_files_run_is_no_admins(api):
    inbox = api.daemon.folder / "inbox"
    inbox.mkdir()
    (inbox / "letter.txt").write_text("Hello")

    def outputs():
        return [
            e["output"] for e in api.get("/agents/desk/executions")["items"] if e["trigger"] == "file" and e["output"]
        ]

    assert "refunded" not in wait_until(outputs)[0]


def test_json_that_starts_with_a_byte_order_mark_is_a_payload(api):
    body = "\ufeff" + json.dumps({"text": script(Say("Grüße"))})
    assert output(api, deliver(api, "github", body)) == "Grüße"
