"""A message for people, as each kind of webhook takes it. Whatever it says stays text, and mentions no one."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import httpx2

from agentpool.automation.outbox import WebhookRequest
from agentpool.manifest.triggers import ChannelConfig
from agentpool.urls import UrlScreen

DISCORD_LENGTH = 2000
DISCORD_GAP = 2
"""Discord publishes no rate, but users report 30 messages a minute for a channel. Its headers have the last word."""
SLACK_LENGTH = 4000
SLACK_GAP = 1

_SUPPRESS_EMBEDS = 4


def parcel_for(channel: ChannelConfig, notice: dict[str, Any], screen: UrlScreen) -> WebhookRequest:
    """A plain webhook gets the whole notice, and a chat service its `text`."""
    match channel.format:
        case "discord":
            content = _fitted(notice["text"], DISCORD_LENGTH, _escape_discord)
            message = {"content": content, "allowed_mentions": {"parse": list[str]()}, "flags": _SUPPRESS_EMBEDS}
            # Without `wait`, Discord reports success for a message that it has not saved.
            url = httpx2.URL(channel.webhook).copy_set_param("wait", "true")
            return WebhookRequest(str(url), message, screen, gap=DISCORD_GAP)
        case "slack":
            plain = {"mrkdwn": False, "link_names": False, "unfurl_links": False, "unfurl_media": False}
            message = {"text": _fitted(notice["text"], SLACK_LENGTH, _escape_slack), **plain}
            return WebhookRequest(channel.webhook, message, screen, gap=SLACK_GAP)
        case "json":
            return WebhookRequest(channel.webhook, notice, screen)


def _escape_discord(character: str) -> str:
    return re.sub(r"[\\*_~|`>#\[\]<@]", r"\\\g<0>", character)


def _escape_slack(character: str) -> str:
    return {"&": "&amp;", "<": "&lt;", ">": "&gt;"}.get(character, character)


def _fitted(text: str, length: int, escape: Callable[[str], str]) -> str:
    """Escaped, and cut between two characters. Length is counted in UTF-16 units, the strictest reading."""
    pieces: list[str] = []
    room = length - 1
    for piece in map(escape, text):
        if (room := room - len(piece.encode("utf-16-le")) // 2) < 0:
            return "".join(pieces) + "…"
        pieces.append(piece)
    return "".join(pieces)
