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
    if trigger.signature == "standard":
        return _standard_delivery(trigger.secret, headers, body)

    def signature(prefix: str) -> str:
        return hmac.new(trigger.secret.encode(), prefix.encode() + body, hashlib.sha256).hexdigest()

    match trigger.signature:
        case "github":
            is_valid = _same(headers.get("x-hub-signature-256", ""), f"sha256={signature('')}")
        case "slack":
            time = headers.get("x-slack-request-timestamp", "")
            is_valid = _is_recent(time) and _same(
                headers.get("x-slack-signature", ""), "v0=" + signature(f"v0:{time}:")
            )
        case "stripe":
            items = [item.strip().partition("=") for item in headers.get("stripe-signature", "").split(",")]
            time = next((given for name, _, given in items if name == "t"), "")
            expected = signature(f"{time}.")
            is_valid = _is_recent(time) and any(_same(given, expected) for name, _, given in items if name == "v1")
    # These senders sign no delivery id, so only the body can tell a replay.
    return hashlib.sha256(body).hexdigest() if is_valid else None


def _standard_delivery(secret: str, headers: Mapping[str, str], body: bytes) -> str | None:
    prefix = "webhook" if "webhook-signature" in headers else "svix"
    delivery, time, signatures = (headers.get(f"{prefix}-{name}", "") for name in ("id", "timestamp", "signature"))
    if not delivery or not _is_recent(time):
        return None
    signed = hmac.digest(_key(secret), f"{delivery}.{time}.".encode() + body, hashlib.sha256)
    expected = "v1," + base64.b64encode(signed).decode()
    return delivery if any(_same(given, expected) for given in signatures.split()) else None


def _is_recent(time: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,12}", time)) and abs(now().timestamp() - int(time)) <= TOLERANCE


def _key(secret: str) -> bytes:
    if secret.startswith("whsec_"):
        with suppress(ValueError):
            return base64.b64decode(secret.removeprefix("whsec_") + "==") or secret.encode()
    return secret.encode()


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(), expected.encode())
