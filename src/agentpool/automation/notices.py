"""The notices about approvals and budgets, and the formats in which a webhook gets any notice.

A request goes to the webhook that is configured when it is sent, so correcting a URL also saves the pending notices.
"""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator, Callable
from contextlib import asynccontextmanager
from typing import Any

import httpx2

from agentpool.automation.outbox import Outbox, WebhookRequest
from agentpool.automation.polling import wake_on_interrupts
from agentpool.bus import EventBus
from agentpool.cancellation import in_background
from agentpool.errors import NotFound
from agentpool.interrupts import Interrupt
from agentpool.manifest.triggers import ChannelConfig
from agentpool.messages import as_json, as_text, map_strings
from agentpool.nodes.node import HostLookup
from agentpool.runs import approvals
from agentpool.store import interrupts, shared_timestamps
from agentpool.store.outbox import ApprovalAddress, BudgetAddress, OutboxMessage
from agentpool.urls import UrlScreen

MAX_QUOTE_LENGTH = 4000
FLUSH_TIMEOUT = 5
"""Seconds that a stopping process spends on notices that have not been tried."""


DISCORD_LENGTH = 2000
DISCORD_INTERVAL = 2
"""Discord publishes no rate, but users report 30 messages a minute for a channel. Its headers can slow this further."""
SLACK_LENGTH = 4000
SLACK_INTERVAL = 1
_DISCORD_SUPPRESS_EMBEDS = 4


class ApprovalNotifier:
    """Tells webhooks that an approval waits, or has closed. `runs.approvals` stores the notices with the approval."""

    def __init__(self, hosts: HostLookup, bus: EventBus, outbox: Outbox) -> None:
        self._hosts = hosts
        self._bus = bus
        self._outbox = outbox
        outbox.register(ApprovalAddress, self._build_request)

    async def record_daemon(self, url: str) -> None:
        """Store this daemon's address, for the links of every process that shares its database."""
        await shared_timestamps.record_daemon_url(self._hosts().storage, url)

    async def link_to(self, approval: Interrupt) -> str:
        """The address that opens an approval in Studio: at `server.public_url`, or at the daemon that started last."""
        host = self._hosts()
        return f"{await shared_timestamps.public_url(host.storage, host.manifest)}/studio/inbox/{approval.id}"

    @asynccontextmanager
    async def running(self) -> AsyncGenerator[None]:
        """Run the outbox, and wake it whenever this process opens or closes an approval."""
        async with self._outbox.running():
            try:
                async with in_background(wake_on_interrupts(self._bus, self._wake_outbox)):
                    yield
            finally:
                if self._hosts().manifest.approvals.notify:  # a command ends as soon as its run waits
                    await self._outbox.flush(ApprovalAddress, FLUSH_TIMEOUT)

    def _wake_outbox(self) -> None:
        if self._hosts().manifest.approvals.notify:
            self._outbox.wake()

    async def _build_request(self, address: ApprovalAddress, message: OutboxMessage) -> WebhookRequest | None:
        host = self._hosts()
        if (channel := approvals.webhooks(host.manifest).get(address)) is None:
            raise NotFound("Its webhook is no longer configured.")
        if (found := await host.storage.read(interrupts.with_workspace, message.body["interrupt_id"])) is None:
            return None
        approval, workspace = found
        notice = map_strings(_approval_notice(message.body["event"], approval), host.redact)
        notice["text"] = notice["text"][:MAX_QUOTE_LENGTH]
        notice |= {"id": message.id, "workspace": workspace, "url": await self.link_to(approval)}
        return format_request(channel, notice, UrlScreen(allow_private=True))


def _approval_notice(event: str, approval: Interrupt) -> dict[str, Any]:
    shared = ("kind", "run_id", "session_id", "tool", "arguments", "requested_by", "reason", "approver_role")
    notice = {"event": event, "interrupt_id": approval.id, "agent": approval.node}
    notice |= {name: getattr(approval, name) for name in (*shared, "expires_at")}
    if event == "waiting":
        return as_json(notice | {"text": _waiting_text(approval), "time": approval.created_at})
    ending = {name: getattr(approval, name) for name in ("status", "answered_by", "answer")}
    return as_json(notice | ending | {"text": _closed_text(approval), "time": approval.answered_at})


def _waiting_text(approval: Interrupt) -> str:
    """The arguments come last, since a long text is cut at its end."""
    lines = [
        f"Approval needed: {approval.message}",
        f"Requested by: {approval.requested_by}",
        approval.approver_role and f"Needs the role: {approval.approver_role}",
        f"Arguments: {as_text(approval.arguments)}",
    ]
    return "\n".join(filter(None, lines))


def _closed_text(approval: Interrupt) -> str:
    answer, by = approval.answer, f" by {approval.answered_by}" if approval.answered_by else ""
    lines = [
        f"{approval.status.capitalize()}{by}: {approval.message}",
        answer and answer.note and f"Note: {answer.note}",
        answer and answer.arguments is not None and f"Edited arguments: {as_text(answer.arguments)}",
    ]
    return "\n".join(line for line in lines if isinstance(line, str) and line)


async def budget_request(hosts: HostLookup, address: BudgetAddress, message: OutboxMessage) -> WebhookRequest | None:
    """The request for a notice about a budget."""
    channels, index = hosts().manifest.limits.budgets.notify, int(address.name)
    if index >= len(channels):
        return None
    return format_request(channels[index], message.body, UrlScreen(allow_private=True))


def format_request(channel: ChannelConfig, notice: dict[str, Any], screen: UrlScreen) -> WebhookRequest:
    """A JSON webhook gets the whole notice. A chat service gets its `text`, with no markup and no mentions.

    A notice's `url` follows the text. It must come from the manifest, since it is not escaped.
    """
    link = f"\n{notice['url']}" if "url" in notice else ""
    match channel.format:
        case "discord":
            content = _escape_and_truncate(notice["text"], DISCORD_LENGTH - len(link), _escape_discord) + link
            body = {"content": content, "allowed_mentions": {"parse": list[str]()}, "flags": _DISCORD_SUPPRESS_EMBEDS}
            # Without `wait`, Discord reports success for a message that it has not saved.
            url = httpx2.URL(channel.webhook).copy_set_param("wait", "true")
            return WebhookRequest(str(url), body, screen, min_interval=DISCORD_INTERVAL)
        case "slack":
            plain = {"mrkdwn": False, "link_names": False, "unfurl_links": False, "unfurl_media": False}
            text = _escape_and_truncate(notice["text"], SLACK_LENGTH - len(link), _escape_slack) + link
            return WebhookRequest(channel.webhook, {"text": text, **plain}, screen, min_interval=SLACK_INTERVAL)
        case "json":
            return WebhookRequest(channel.webhook, notice, screen)


def _escape_discord(character: str) -> str:
    return re.sub(r"[\\*_~|`>#\[\]<@]", r"\\\g<0>", character)


def _escape_slack(character: str) -> str:
    return {"&": "&amp;", "<": "&lt;", ">": "&gt;"}.get(character, character)


def _escape_and_truncate(text: str, length: int, escape: Callable[[str], str]) -> str:
    """No escape sequence is cut in half. Length is counted in UTF-16 units, the strictest reading of the limits."""
    pieces: list[str] = []
    remaining = length - 1
    for piece in map(escape, text):
        if (remaining := remaining - len(piece.encode("utf-16-le")) // 2) < 0:
            return "".join(pieces) + "…"
        pieces.append(piece)
    return "".join(pieces)
