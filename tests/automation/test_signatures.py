"""The examples that the two schemes' own documentation gives."""

from datetime import UTC, datetime

from agentpool.automation.webhooks import verify_signature
from agentpool.manifest.triggers import WebhookTriggerConfig


def test_the_example_of_standard_webhooks_is_accepted_until_it_is_too_old(monkeypatch):
    trigger = WebhookTriggerConfig(secret="whsec_" + "MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw")  # apart, for secret scanners
    headers = {
        "webhook-id": "msg_p5jXN8AQM9LWM0D4loKWxJek",
        "webhook-timestamp": "1614265330",
        "webhook-signature": "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=",
    }
    assert verify_signature(trigger, headers, b'{"test": 2432232314}') is None
    monkeypatch.setattr("agentpool.automation.webhooks.now", lambda: datetime.fromtimestamp(1614265330, UTC))
    assert verify_signature(trigger, headers, b'{"test": 2432232314}') == headers["webhook-id"]


def test_githubs_example_is_accepted_only_with_its_own_body():
    trigger = WebhookTriggerConfig(secret="It's a Secret to Everybody", signature="github")
    headers = {"x-hub-signature-256": "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"}
    assert verify_signature(trigger, headers, b"Hello, World!")
    assert verify_signature(trigger, headers, b"Hello, World?") is None
