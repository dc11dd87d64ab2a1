"""Proof that a request to a webhook trigger comes from someone who has its secret."""

from __future__ import annotations

import base64
import hashlib
import hmac
import re
from collections.abc import Mapping
from contextlib import suppress

from agentpool.manifest.triggers import WebhookTriggerConfig
from agentpool.messages import now

TOLERANCE = 300
"""How many seconds a request's timestamp may be off."""


def delivery_of(trigger: WebhookTriggerConfig, headers: Mapping[str, str], body: bytes) -> str | None:
    """What a repeat of this request would have in common with it, or None unless it is well signed."""
    if trigger.signature == "github":
        # GitHub signs neither its delivery id nor a time, so only the body can tell a replay.
        expected = "sha256=" + hmac.new(trigger.secret.encode(), body, hashlib.sha256).hexdigest()
        return hashlib.sha256(body).hexdigest() if _same(headers.get("x-hub-signature-256", ""), expected) else None
    delivery, time = headers.get("webhook-id", ""), headers.get("webhook-timestamp", "")
    if not delivery or not re.fullmatch(r"[0-9]{1,12}", time) or abs(now().timestamp() - int(time)) > TOLERANCE:
        return None
    signed = hmac.digest(_key(trigger.secret), f"{delivery}.{time}.".encode() + body, hashlib.sha256)
    expected = "v1," + base64.b64encode(signed).decode()
    return delivery if any(_same(given, expected) for given in headers.get("webhook-signature", "").split()) else None


def _key(secret: str) -> bytes:
    if secret.startswith("whsec_"):
        with suppress(ValueError):
            return base64.b64decode(secret.removeprefix("whsec_") + "==") or secret.encode()
    return secret.encode()


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(), expected.encode())
