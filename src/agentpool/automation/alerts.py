"""Checks the alerts of triggered runs, and makes the notices that report an alert or a waiting run."""

from __future__ import annotations

import math
import operator
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import timedelta
from functools import partial
from typing import Any

from sqlalchemy import Connection

from agentpool.automation.notices import MAX_QUOTE_LENGTH, format_request
from agentpool.automation.outbox import WebhookRequest
from agentpool.automation.targets import TargetKey, TriggerTarget, all_targets
from agentpool.errors import NotFound
from agentpool.ids import stable_id
from agentpool.interrupts import Interrupt
from agentpool.manifest.triggers import AlertConfig, ChannelConfig
from agentpool.messages import as_dict, as_json, as_text, now, parse_if_json
from agentpool.nodes.node import HostContext, HostLookup
from agentpool.records import AlertCheck, Run
from agentpool.store import firings, outbox, shared_timestamps
from agentpool.store.firings import Firing
from agentpool.store.outbox import NoticeAddress, OutboxMessage
from agentpool.store.shared_timestamps import TimestampKey
from agentpool.urls import UrlScreen

RETRY_FOR = timedelta(days=1)


_ROUTING = "routing"
"""The key in a stored notice that helps to find its webhook after the manifest is edited. It is not sent."""

_OPERATORS = {
    "gt": (operator.gt, "above"),
    "gte": (operator.ge, "at least"),
    "lt": (operator.lt, "below"),
    "lte": (operator.le, "at most"),
    "eq": (operator.eq, "equal to"),
    "ne": (operator.ne, "not"),
}


def check_and_close(
    connection: Connection, host: HostContext, target: TriggerTarget | None, firing: Firing, outcome: Run | str
) -> None:
    """Check the target's alerts, close the firing and enqueue the notices, in one transaction.

    `outcome` is the firing's run, which has ended, or the reason why no run started.
    """
    alerts = target.node.agentpool_automation.alerts if target else ()
    checks = tuple(_check(alert, outcome) for alert in alerts)
    if not firings.close(connection, firing.id, checks) or target is None:
        return
    run = outcome if isinstance(outcome, Run) else None
    for alert, check in zip(alerts, checks, strict=True):
        address = target.key.address("alert", alert.id)
        cooldown = shared_timestamps.get(connection, _cooldown_key(address, check.state))
        if check.state == "ok" or (alert.cooldown and cooldown and cooldown.at > now()):
            continue
        event = "alert" if check.state == "fired" else "check_failed"
        notice = _notice(host, firing, event, _alert_text(firing.node, check, run)) | asdict(check)
        subject = f"the alert {alert.id} of {firing.node}"
        outbox.insert(connection, _message(alert_message_id(firing.id, alert.id), target, address, subject, notice))


def alert_message_id(firing_id: str, alert_id: str) -> str:
    return stable_id(firing_id, alert_id)


def waiting_message(host: HostContext, target: TriggerTarget, firing: Firing, interrupt: Interrupt) -> OutboxMessage:
    """The notice that a triggered run waits for an answer."""
    subject = interrupt.subject
    notice = _notice(host, firing, "waiting", f"{firing.node} waits for an answer to {subject}.\n{interrupt.message}")
    notice.update(
        interrupt_id=interrupt.id, kind=interrupt.kind, tool=interrupt.tool, expires_at=as_json(interrupt.expires_at)
    )
    return _message(interrupt.id, target, target.key.address("trigger", firing.trigger), subject, notice)


async def build_request(hosts: HostLookup, address: NoticeAddress, message: OutboxMessage) -> WebhookRequest:
    """Use the webhook that is configured now, so that correcting a URL also saves the pending notices."""
    host = hosts()
    target = all_targets(host).get(TargetKey(address.workspace, address.node))
    channel = target and (target.channels.get(address) or _renamed_channel(target, address, message.body))
    if target is None or channel is None:
        raise NotFound("Its webhook is no longer configured.")
    is_trusted = target.node.agentpool_automation.caller is None or host.manifest.server.allow_private_urls
    notice = {key: value for key, value in message.body.items() if key != _ROUTING}
    request = format_request(channel, notice, UrlScreen(allow_private=is_trusted))
    if isinstance(channel, AlertConfig) and channel.cooldown:
        return replace(request, on_sent=partial(_start_cooldown, address, message, timedelta(seconds=channel.cooldown)))
    return request


def _check(alert: AlertConfig, outcome: Run | str) -> AlertCheck:
    condition: dict[str, Any] = {"alert": alert.id, **alert.model_dump(include={"metric", "operator", "threshold"})}
    if isinstance(outcome, str):
        return AlertCheck(**condition, state="failed", reason=f"The run could not start. {outcome}")
    if outcome.reply is None:
        reason = f"The run failed. {outcome.error.message}" if outcome.error else "The run was cancelled."
        return AlertCheck(**condition, state="failed", reason=reason)
    if (value := _metric_value(alert.metric, outcome.reply.content)) is None:
        return AlertCheck(**condition, state="failed", reason=f"The answer has no number at {alert.metric}.")
    holds = _OPERATORS[alert.operator][0](value, alert.threshold)
    return AlertCheck(**condition, state="fired" if holds else "ok", value=value)


def _metric_value(metric: str, answer: Any) -> float | None:
    value = parse_if_json(as_json(answer))
    for name in metric.split("."):
        value = as_dict(value).get(name)
    with suppress(OverflowError):
        if isinstance(value, int | float) and math.isfinite(value):
            return float(value)
    return None


def _alert_text(node: str, check: AlertCheck, run: Run | None) -> str:
    if check.value is None:
        return f"{node}: {check.metric} could not be checked. {check.reason}"
    condition = f"{_OPERATORS[check.operator][1]} {check.threshold:.15g}"
    answer = as_text(run.reply.content) if run and run.reply else ""
    return f"{node}: {check.metric} is {check.value:.15g}, which is {condition}.\n{answer}"


def _notice(host: HostContext, firing: Firing, event: str, text: str) -> dict[str, Any]:
    headline, _, details = host.redact(text).partition("\n")
    lines = [headline[:MAX_QUOTE_LENGTH], firing.run_id and f"Run: {firing.run_id}", details[:MAX_QUOTE_LENGTH]]
    return {
        "event": event,
        "text": "\n".join(filter(None, lines)),
        "agent": firing.node,
        "trigger": firing.trigger,
        "run_id": firing.run_id,
        "time": as_json(now()),
    }


def _message(
    message_id: str, target: TriggerTarget, address: NoticeAddress, subject: str, notice: dict[str, Any]
) -> OutboxMessage:
    names = [each.name for each in target.channels if each.source == address.source]
    routing = {"webhook": stable_id(target.channels[address].webhook), "names": names}
    return OutboxMessage(
        id=message_id,
        address=address,
        subject=subject,
        run_id=notice["run_id"],
        body={"id": message_id, **notice, _ROUTING: routing},
        expires_at=now() + RETRY_FOR,
    )


def _renamed_channel(target: TriggerTarget, address: NoticeAddress, notice: dict[str, Any]) -> ChannelConfig | None:
    """The alert or trigger that replaced the notice's own: a new one with the same webhook or, failing that, metric."""
    routing: dict[str, Any] = notice.get(_ROUTING, {})

    def similarity(channel: ChannelConfig) -> tuple[bool, bool, bool]:
        same_metric = isinstance(channel, AlertConfig) and channel.metric == notice["metric"]
        same_operator = isinstance(channel, AlertConfig) and channel.operator == notice["operator"]
        return stable_id(channel.webhook) == routing.get("webhook"), same_metric, same_metric and same_operator

    added = (
        channel
        for each, channel in target.channels.items()
        if each.source == address.source and each.name not in routing.get("names", ())
    )
    return max((channel for channel in added if any(similarity(channel))), key=similarity, default=None)


def _cooldown_key(address: NoticeAddress, state: str) -> TimestampKey:
    """Each state has its own cooldown, so that a failed check cannot silence the alert itself."""
    return TimestampKey("cooldown", address.workspace, address.node, address.name, state)


def _start_cooldown(address: NoticeAddress, sent: OutboxMessage, cooldown: timedelta, connection: Connection) -> None:
    """Also drop the pending notices that the cooldown would have prevented, had `sent` arrived at once."""
    state = sent.body["state"]
    shared_timestamps.advance(connection, _cooldown_key(address, state), now() + cooldown)
    for pending in outbox.pending_to(connection, address):
        if pending.body["state"] == state and pending.expires_at - sent.expires_at < cooldown:
            outbox.remove(connection, pending.id)
