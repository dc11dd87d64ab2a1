"""Delivers the notices of `approvals.notify`. `runs.approvals` chooses them as their approval is stored."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, cast

from agentpool.automation.alerts import format_request
from agentpool.automation.outbox import Outbox, WebhookRequest
from agentpool.bus import EventBus
from agentpool.errors import NotFound, Unavailable
from agentpool.interrupts import Interrupt
from agentpool.messages import as_json, as_text
from agentpool.nodes.node import HostContext, HostLookup
from agentpool.runs import approvals
from agentpool.store import interrupts, shared_timestamps
from agentpool.store.outbox import ApprovalAddress, OutboxMessage
from agentpool.urls import UrlScreen

MAX_QUOTE_LENGTH = 4000
FLUSH_TIMEOUT = 5
"""Seconds that a stopping process spends on notices that have not been tried."""


class ApprovalNotifier:
    """Tells webhooks that an approval waits, or has closed."""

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
            waking = asyncio.create_task(self._wake_outbox())
            try:
                yield
            finally:
                waking.cancel()
                await asyncio.wait([waking])
                if self._hosts().manifest.approvals.notify:  # a command ends as soon as its run waits
                    await self._outbox.flush(ApprovalAddress, FLUSH_TIMEOUT)

    async def _wake_outbox(self) -> None:
        with suppress(Unavailable):
            async with aclosing(self._bus.follow_interrupt_changes()) as changes:
                async for _ in changes:
                    if self._hosts().manifest.approvals.notify:
                        self._outbox.wake()

    async def _build_request(self, address: ApprovalAddress, message: OutboxMessage) -> WebhookRequest | None:
        host = self._hosts()
        if (channel := approvals.webhooks(host.manifest).get(address)) is None:
            raise NotFound("Its webhook is no longer configured.")
        if (found := await host.storage.read(interrupts.with_workspace, message.body["interrupt_id"])) is None:
            return None
        approval, workspace = found
        notice = _redacted(host, _notice(message.body["event"], approval))
        notice["text"] = notice["text"][:MAX_QUOTE_LENGTH]
        notice |= {"id": message.id, "workspace": workspace, "url": await self.link_to(approval)}
        return format_request(channel, notice, UrlScreen(allow_private=True))


def _notice(event: str, approval: Interrupt) -> dict[str, Any]:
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


def _redacted(host: HostContext, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(host, item) for key, item in cast("dict[str, Any]", value).items()}
    if isinstance(value, list):
        return [_redacted(host, item) for item in cast("list[Any]", value)]
    return host.redact(value) if isinstance(value, str) else value
