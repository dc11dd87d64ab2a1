"""What a signed request to a webhook trigger says, as each sender encodes it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast
from urllib.parse import parse_qsl

from agentpool.manifest.triggers import WebhookTriggerConfig
from agentpool.messages import as_json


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
