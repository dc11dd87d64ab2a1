"""Proof that a request to a webhook trigger comes from someone who has its secret.

What a signed request to a webhook trigger says, as each sender encodes it.
"""

from __future__ import annotations

import base64
import hashlib
import hmac
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast
from urllib.parse import parse_qsl

from agentpool.manifest.triggers import WebhookTriggerConfig
from agentpool.messages import as_json, now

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


@dataclass(frozen=True, slots=True)
class WebhookChallenge:
    """The answer with which Slack verifies a URL."""

    challenge: str


@dataclass(frozen=True, slots=True)
class WebhookDelivery:
    text: str
    payload: Any
    """None unless the body is JSON or a form."""
    event_id: str | None = None
    """The sender's id for the event, if that is in the body. A retry has the same one."""
    is_handshake: bool = False
    """It is about the connection, and reports no event."""
    challenge: WebhookChallenge | None = None


def read_delivery(trigger: WebhookTriggerConfig, headers: Mapping[str, str], body: bytes) -> WebhookDelivery:
    text = body.decode(errors="replace")
    payload = _json_in(text)
    if payload is None and trigger.signature in ("github", "slack") and (form := _form_in(text)):
        # Both put JSON into the field `payload`. Slack's commands are plain forms.
        inner = _json_in(form.get("payload", ""))
        text, payload = (text, form) if inner is None else (form["payload"], inner)
    fields = cast("dict[str, Any]", payload) if isinstance(payload, dict) else {}
    kind = fields.get("type")
    match trigger.signature:
        case "github":
            is_ping = headers.get("x-github-event") == "ping" or {"zen", "hook_id"} <= fields.keys()
            return WebhookDelivery(text, payload, is_handshake=is_ping)
        case "slack":
            challenge = WebhookChallenge(str(fields.get("challenge", ""))) if kind == "url_verification" else None
            is_handshake = kind in ("url_verification", "app_rate_limited") or "ssl_check" in fields
            return WebhookDelivery(text, payload, _text_at(fields, "event_id"), is_handshake, challenge)
        case "stripe":
            return WebhookDelivery(text, payload, _text_at(fields, "id"), kind == "v2.core.event_destination.ping")
        case "standard":
            return WebhookDelivery(text, payload)


def _text_at(fields: Mapping[str, Any], name: str) -> str | None:
    return value if isinstance(value := fields.get(name), str) else None


def _json_in(text: str) -> Any:
    try:
        return as_json(json.loads(text))
    except (ValueError, RecursionError):
        return None


def _form_in(text: str) -> dict[str, str] | None:
    try:
        return dict(parse_qsl(text, keep_blank_values=True, strict_parsing=True))
    except ValueError:
        return None
