"""Incoming requests to webhook triggers: each sender's signature scheme and payload format."""

from __future__ import annotations

import base64
import hashlib
import hmac
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl

from agentpool.decoding import decode_text
from agentpool.manifest.triggers import WebhookTriggerConfig
from agentpool.messages import as_dict, as_json, now

TIMESTAMP_TOLERANCE = 300
"""How many seconds a request's timestamp may be off."""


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
    """The sender's id for the event, if that is in the body. A retry has the same id."""
    is_handshake: bool = False
    """Whether the sender is only testing the URL, and reports no event."""
    challenge: WebhookChallenge | None = None


def verify_signature(trigger: WebhookTriggerConfig, headers: Mapping[str, str], body: bytes) -> str | None:
    """Return an id that a repeat of this request would share, or None if the signature is not valid."""
    if trigger.signature == "standard":
        return _verify_standard(trigger.secret, headers, body)

    def signature(prefix: str) -> str:
        return hmac.new(trigger.secret.encode(), prefix.encode() + body, hashlib.sha256).hexdigest()

    match trigger.signature:
        case "github":
            is_valid = _is_equal(headers.get("x-hub-signature-256", ""), f"sha256={signature('')}")
        case "slack":
            is_valid = is_signed_by_slack(trigger.secret, headers, body)
        case "stripe":
            items = [item.strip().partition("=") for item in headers.get("stripe-signature", "").split(",")]
            time = next((given for name, _, given in items if name == "t"), "")
            expected = signature(f"{time}.")
            is_valid = _is_recent(time) and any(_is_equal(given, expected) for name, _, given in items if name == "v1")
    # These senders sign no delivery id, so only the body identifies a replay.
    return hashlib.sha256(body).hexdigest() if is_valid else None


def is_signed_by_slack(secret: str, headers: Mapping[str, str], body: bytes) -> bool:
    time = headers.get("x-slack-request-timestamp", "")
    expected = "v0=" + hmac.new(secret.encode(), f"v0:{time}:".encode() + body, hashlib.sha256).hexdigest()
    return _is_recent(time) and _is_equal(headers.get("x-slack-signature", ""), expected)


def parse_delivery(trigger: WebhookTriggerConfig, headers: Mapping[str, str], body: bytes) -> WebhookDelivery:
    text = decoded.text if (decoded := decode_text(body)) else body.decode(errors="replace")
    payload = _parse_json(text)
    if payload is None and trigger.signature in ("github", "slack") and (form := _parse_form(text)):
        # Both put JSON into the field `payload`. Slack's commands are plain forms.
        inner = _parse_json(form.get("payload", ""))
        text, payload = (text, form) if inner is None else (form["payload"], inner)
    fields = as_dict(payload)
    kind = fields.get("type")
    match trigger.signature:
        case "github":
            is_ping = headers.get("x-github-event") == "ping" or {"zen", "hook_id"} <= fields.keys()
            return WebhookDelivery(text, payload, is_handshake=is_ping)
        case "slack":
            challenge = WebhookChallenge(str(fields.get("challenge", ""))) if kind == "url_verification" else None
            is_handshake = kind in ("url_verification", "app_rate_limited") or "ssl_check" in fields
            return WebhookDelivery(text, payload, _text_field(fields, "event_id"), is_handshake, challenge)
        case "stripe":
            return WebhookDelivery(text, payload, _text_field(fields, "id"), kind == "v2.core.event_destination.ping")
        case "standard":
            return WebhookDelivery(text, payload)


def _verify_standard(secret: str, headers: Mapping[str, str], body: bytes) -> str | None:
    """The Standard Webhooks scheme, whose headers Svix sends under its own prefix."""
    prefix = "webhook" if "webhook-signature" in headers else "svix"
    delivery, time, signatures = (headers.get(f"{prefix}-{name}", "") for name in ("id", "timestamp", "signature"))
    if not delivery or not _is_recent(time):
        return None
    signed = hmac.digest(_decode_secret(secret), f"{delivery}.{time}.".encode() + body, hashlib.sha256)
    expected = "v1," + base64.b64encode(signed).decode()
    return delivery if any(_is_equal(given, expected) for given in signatures.split()) else None


def _is_recent(time: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,12}", time)) and abs(now().timestamp() - int(time)) <= TIMESTAMP_TOLERANCE


def _decode_secret(secret: str) -> bytes:
    if secret.startswith("whsec_"):
        with suppress(ValueError):
            return base64.b64decode(secret.removeprefix("whsec_") + "==") or secret.encode()
    return secret.encode()


def _is_equal(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(), expected.encode())


def _text_field(fields: Mapping[str, Any], name: str) -> str | None:
    return value if isinstance(value := fields.get(name), str) else None


def _parse_json(text: str) -> Any:
    try:
        return as_json(json.loads(text))
    except (ValueError, RecursionError):
        return None


def _parse_form(text: str) -> dict[str, str] | None:
    try:
        return dict(parse_qsl(text, keep_blank_values=True, strict_parsing=True))
    except ValueError:
        return None
