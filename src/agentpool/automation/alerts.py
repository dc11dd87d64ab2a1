"""Checks a triggered run, and puts what people must hear of it into the outbox.

A message for people, as each kind of webhook takes it. Whatever it says stays text, and mentions no one.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import timedelta
from functools import partial
from typing import Any, cast

import httpx2
from sqlalchemy import Connection

from agentpool.automation.outbox import WebhookRequest, digest
from agentpool.automation.targets import TriggerTarget, posts_in
from agentpool.errors import NotFound
from agentpool.interrupts import Interrupt
from agentpool.manifest.triggers import AlertConfig, ChannelConfig
from agentpool.messages import as_json, as_text, now, parsed
from agentpool.nodes.node import HostContext, HostLookup
from agentpool.records import AlertCheck, Run
from agentpool.store import firings, outbox, shared_timestamps
from agentpool.store.firings import Firing
from agentpool.store.outbox import OutboxMessage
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


NOTICE = "notice"
PATIENCE = timedelta(days=1)
LONGEST_QUOTE = 4000
_ROUTING = "routing"
"""The key in a letter's body by which its webhook is found again after an edit. It is not sent."""

_OPERATORS = {
    "gt": (operator.gt, "above"),
    "gte": (operator.ge, "at least"),
    "lt": (operator.lt, "below"),
    "lte": (operator.le, "at most"),
    "eq": (operator.eq, "equal to"),
    "ne": (operator.ne, "not"),
}


def check(alert: AlertConfig, outcome: Run | str) -> AlertCheck:
    """`outcome` is a run that has ended, or the reason that there is none."""
    about: dict[str, Any] = {"alert": alert.id, **alert.model_dump(include={"metric", "operator", "threshold"})}
    if isinstance(outcome, str):
        return AlertCheck(**about, state="failed", reason=f"The run could not start. {outcome}")
    if outcome.reply is None:
        reason = f"The run failed. {outcome.error.message}" if outcome.error else "The run was cancelled."
        return AlertCheck(**about, state="failed", reason=reason)
    if (value := _number_at(alert.metric, outcome.reply.content)) is None:
        return AlertCheck(**about, state="failed", reason=f"The answer has no number at {alert.metric}.")
    holds = _OPERATORS[alert.operator][0](value, alert.threshold)
    return AlertCheck(**about, state="fired" if holds else "ok", value=value)


def letter_id(firing_id: str, alert: str) -> str:
    return digest(firing_id, alert)


def settle(
    connection: Connection, host: HostContext, post: TriggerTarget | None, firing: Firing, outcome: Run | str
) -> None:
    """Close a firing with its checks, and post their letters, in one transaction."""
    alerts = post.node.automation.alerts if post else ()
    checks = tuple(check(alert, outcome) for alert in alerts)
    if not firings.close(connection, firing.id, checks) or post is None:
        return
    run = outcome if isinstance(outcome, Run) else None
    for alert, result in zip(alerts, checks, strict=True):
        address = post.address("alert", alert.id)
        cooldown = shared_timestamps.get(connection, "cooldown", _cooldown_key(result.state, address))
        if result.state == "ok" or (alert.cooldown and cooldown and cooldown.at > now()):
            continue
        event = "alert" if result.state == "fired" else "check_failed"
        notice = _notice(host, event, _wording(post, result, run), post, firing) | asdict(result)
        subject = f"the alert {alert.id} of {post.node.name}"
        outbox.post(connection, _letter(letter_id(firing.id, alert.id), post, address, subject, firing, notice))


def waiting_letter(host: HostContext, post: TriggerTarget, firing: Firing, asked: Interrupt) -> OutboxMessage:
    text = f"{post.node.name} waits for an answer to the {asked.kind} {asked.id}.\n{asked.message}"
    about = {"interrupt_id": asked.id, "kind": asked.kind, "tool": asked.tool, "expires_at": as_json(asked.expires_at)}
    notice = _notice(host, "waiting", text, post, firing) | about
    address = post.address("trigger", firing.trigger)
    return _letter(asked.id, post, address, f"the {asked.kind} {asked.id}", firing, notice)


async def pack(hosts: HostLookup, letter: OutboxMessage) -> WebhookRequest:
    """With the webhook that is configured now, so that correcting a URL also saves the letters that wait for it."""
    host = hosts()
    post = posts_in(host).get(letter.address.split(" ", 2)[2])
    channel = post and (post.channels.get(letter.address) or _edited_channel(post, letter))
    if post is None or channel is None:
        raise NotFound("Its webhook is no longer configured.")
    trusted = post.node.automation.caller is None or host.manifest.server.allow_private_urls
    notice = {key: value for key, value in letter.body.items() if key != _ROUTING}
    parcel = parcel_for(channel, notice, UrlScreen(allow_private=trusted))
    if isinstance(channel, AlertConfig) and channel.cooldown:
        return replace(parcel, on_sent=partial(_start_cooldown, letter, timedelta(seconds=channel.cooldown)))
    return parcel


def _edited_channel(post: TriggerTarget, letter: OutboxMessage) -> ChannelConfig | None:
    """What the letter's alert or trigger has become: a new one with the same webhook or, failing that, metric."""
    routing: dict[str, Any] = letter.body.get(_ROUTING, {})

    def likeness(channel: ChannelConfig) -> tuple[bool, bool, bool]:
        same_metric = isinstance(channel, AlertConfig) and channel.metric == letter.body["metric"]
        same_operator = isinstance(channel, AlertConfig) and channel.operator == letter.body["operator"]
        return digest(channel.webhook) == routing.get("webhook"), same_metric, same_metric and same_operator

    new = (
        channel
        for address, channel in post.channels.items()
        if address.split()[0] == letter.address.split()[0] and address not in routing.get("addresses", ())
    )
    return max((channel for channel in new if any(likeness(channel))), key=likeness, default=None)


def _cooldown_key(state: str, address: str) -> str:
    """One for each state, so that a failed check cannot silence the alert itself."""
    return f"{state} {address}"


def _start_cooldown(sent: OutboxMessage, cooldown: timedelta, connection: Connection) -> None:
    """Also drop the queued letters that the cooldown would have prevented, had this one arrived at once."""
    state = sent.body["state"]
    shared_timestamps.advance(connection, "cooldown", _cooldown_key(state, sent.address), now() + cooldown)
    for queued in outbox.pending_to(connection, NOTICE, sent.address):
        if queued.body["state"] == state and queued.expires_at - sent.expires_at < cooldown:
            outbox.remove(connection, queued.id)


def _number_at(metric: str, answer: Any) -> float | None:
    value = parsed(as_json(answer))
    for name in metric.split("."):
        value = cast("dict[str, Any]", value).get(name) if isinstance(value, dict) else None
    with suppress(OverflowError):
        if isinstance(value, int | float) and math.isfinite(value):
            return float(value)
    return None


def _wording(post: TriggerTarget, result: AlertCheck, run: Run | None) -> str:
    if result.value is None:
        return f"{post.node.name}: {result.metric} could not be checked. {result.reason}"
    condition = f"{_OPERATORS[result.operator][1]} {result.threshold:.15g}"
    answer = as_text(run.reply.content) if run and run.reply else ""
    return f"{post.node.name}: {result.metric} is {result.value:.15g}, which is {condition}.\n{answer}"


def _notice(host: HostContext, event: str, text: str, post: TriggerTarget, firing: Firing) -> dict[str, Any]:
    headline, _, details = host.redact(text).partition("\n")
    lines = [headline[:LONGEST_QUOTE], firing.run_id and f"Run: {firing.run_id}", details[:LONGEST_QUOTE]]
    return {
        "event": event,
        "text": "\n".join(filter(None, lines)),
        "agent": post.node.name,
        "trigger": firing.trigger,
        "run_id": firing.run_id,
        "time": as_json(now()),
    }


def _letter(
    own_id: str, post: TriggerTarget, address: str, subject: str, firing: Firing, notice: dict[str, Any]
) -> OutboxMessage:
    routing = {"webhook": digest(post.channels[address].webhook), "addresses": list(post.channels)}
    return OutboxMessage(
        id=own_id,
        kind=NOTICE,
        address=address,
        subject=subject,
        run_id=firing.run_id,
        body={"id": own_id, **notice, _ROUTING: routing},
        expires_at=now() + PATIENCE,
    )
