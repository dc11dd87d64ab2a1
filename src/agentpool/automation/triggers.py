"""`TriggerService`: fires and pauses a node's triggers, and reports their state and its past runs."""

from __future__ import annotations

import json
import secrets
from collections.abc import AsyncGenerator, Mapping
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any, Literal

from sqlalchemy import Connection

from agentpool.automation import alerts
from agentpool.automation.firings import ORIGIN, Fired, FiringService, TriggerEvent, is_paused
from agentpool.automation.outbox import Outbox
from agentpool.automation.scheduler import TriggerScheduler, end_pause, tick_event
from agentpool.automation.targets import TriggerTarget, all_targets, credential_problem
from agentpool.automation.webhooks import WebhookChallenge, parse_delivery, verify_signature
from agentpool.cancellation import in_background
from agentpool.errors import Conflict, Failure, Forbidden, InvalidRequest, NotFound
from agentpool.manifest.triggers import AlertConfig, TriggerConfig
from agentpool.messages import Usage, now
from agentpool.nodes.node import HostLookup
from agentpool.records import AlertCheck, Page, Run
from agentpool.requests import Caller
from agentpool.runs.runner import Runner
from agentpool.store import audit, firings, outbox, runs, shared_timestamps
from agentpool.store.database import Database
from agentpool.store.outbox import NoticeAddress, OutboxMessage

MANUAL = "manual"
HANDSHAKE = "It is a handshake of the sender, not an event."


@dataclass(frozen=True, slots=True, kw_only=True)
class AlertResult(AlertCheck):
    """The check of one alert on one run.

    `delivery` is the status of its message, and `problem` says why the last try at sending it failed.
    """

    delivery: Literal["pending", "sent", "failed", "cooldown"] | None
    problem: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Execution:
    """A run. `duration` is in seconds, `cost` in US dollars, and `tools` counts the calls of each tool.

    It is `manual` if a caller fired its trigger by hand.
    """

    run_id: str
    session_id: str
    origin: str
    trigger: str | None
    manual: bool
    status: Literal["queued", "running", "waiting", "completed", "failed", "timed_out", "cancelled"]
    prompt: str
    started_at: datetime | None
    ended_at: datetime | None
    duration: float | None
    tools: dict[str, int]
    output: Any
    error: Failure | None
    usage: Usage
    cost: float | None
    alert_fired: bool
    alerts: list[AlertResult]


@dataclass(frozen=True, slots=True, kw_only=True)
class Statistics:
    """Totals over a node's runs.

    `success_rate`, from 0 to 1, and `mean_duration`, in seconds, are those of the runs that completed or failed.
    `mean_duration` leaves out the time for which a run waited for a person.
    """

    agent: str
    runs: int
    completed: int
    failed: int
    success_rate: float | None
    mean_duration: float | None
    last_run: datetime | None
    next_run: datetime | None
    paused: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class TriggerState:
    """One of a node's triggers.

    `label` is the schedule in plain words. `skipped_at` is when it last fired without starting a run.
    `stopped_because` is set while its owner lacks the credential for it.
    """

    name: str
    type: str
    enabled: bool
    paused: bool
    stopped_because: str | None
    schedule: str | None
    timezone: str | None
    label: str | None
    next_run: datetime | None
    skipped_at: datetime | None
    skipped_because: str | None


class TriggerService:
    """Triggers, executions and alerts. A method raises `NotFound` for a node that its caller may not use."""

    def __init__(self, database: Database, runner: Runner, hosts: HostLookup, outbox: Outbox) -> None:
        self._database = database
        self._runner = runner
        self._hosts = hosts
        self._firings = FiringService(database, runner, hosts, outbox)
        outbox.register(NoticeAddress, partial(alerts.build_request, hosts))

    @asynccontextmanager
    async def running(self) -> AsyncGenerator[None]:
        """Fire triggers and check alerts while inside this block. Only a network daemon enters it."""
        scheduler = TriggerScheduler(self._database, self._hosts, self._firings)
        async with in_background(scheduler.serve(), self._firings.serve()):
            yield

    async def fire(
        self, caller: Caller, name: str, *, trigger: str | None = None, input: Any = None, key: str | None = None
    ) -> Run:
        """Start a run as the caller, and check its alerts when it ends. The default input is a time trigger's.

        A repeat with the same `key` returns the first run. Raises as `Runner.submit` does, and `Forbidden`.
        """
        target = self._owned_target(caller, name)
        if trigger is not None and trigger not in target.triggers:
            raise InvalidRequest(
                f"trigger: {name} has no trigger {trigger!r}. It has: {', '.join(target.triggers) or 'none'}."
            )
        timed = next((t for n, t in target.triggers.items() if t.type == "time" and trigger in (None, n)), None)
        event = tick_event(target, timed, now()) if timed else TriggerEvent(target, trigger or MANUAL, "", None)
        if input is not None:
            event = replace(event, input=input, template_error=None)
        elif timed is None:
            raise InvalidRequest("input: Give one, since there is no time trigger to take the prompt from.")
        event_id = json.dumps([MANUAL, caller.workspace, caller.user, key or secrets.token_hex()])
        event = replace(event, event_id=event_id, overlap="allow", requested_by=caller)
        fired = await self._firings.fire(event)
        # If there is no run yet, a concurrent request with the same key is starting it.
        return await (self._runner.get(caller, fired.run_id) if fired.run_id else self._runner.submit(event.request()))

    async def receive(
        self, name: str, trigger: str, headers: Mapping[str, str], body: bytes
    ) -> Fired | WebhookChallenge:
        """Fire a webhook trigger. A repeated delivery fires nothing, and returns the run of the first.

        A sender's handshake is acknowledged and fires nothing.

        Raises:
            NotFound: There is no such trigger, or it is not enabled.
            Forbidden: The signature is wrong.
            InvalidRequest, TooManyRequests, Unavailable: The run was not accepted.
        """
        targets = (target for target in all_targets(self._hosts()).values() if target.node.name == name)
        hooks = [
            (target, t)
            for target in targets
            if (t := target.triggers.get(trigger)) and t.enabled and t.type == "webhook"
        ]
        for target, hook in hooks:
            if delivery_id := verify_signature(hook, headers, body):
                delivery = parse_delivery(hook, headers, body)
                if delivery.is_handshake:
                    return delivery.challenge or Fired("skipped", reason=HANDSHAKE)
                default = delivery.text if delivery.payload is None else delivery.payload
                variables = {"body": delivery.text, "payload": delivery.payload}
                event = TriggerEvent.of(target, hook, delivery.event_id or delivery_id, default, variables)
                return await self._firings.fire(event)
        if hooks:
            raise Forbidden("The signature is missing, wrong or too old.")
        raise NotFound(f"There is no webhook trigger {trigger!r} of {name!r}.")

    async def pause(self, caller: Caller, name: str) -> None:
        """Stop a node's triggers in all processes until `resume`. Raises `Forbidden` or `Conflict`."""
        if not (target := self._owned_target(caller, name)).triggers:
            raise Conflict(f"{name} has no triggers to pause.")
        await self._database.sync(shared_timestamps.advance, target.key.timestamp("pause"), now(), caller.user)

    async def resume(self, caller: Caller, name: str) -> None:
        """End a pause. Ticks that fell within it are not fired. Raises `Forbidden`."""
        await self._database.sync(end_pause, self._owned_target(caller, name).key, now())

    async def states(self, caller: Caller, name: str) -> list[TriggerState]:
        """The state of each of a node's triggers. Raises `Forbidden`."""
        target = self._owned_target(caller, name)
        return await self._database.read(
            _trigger_states, target, await credential_problem(self._hosts(), target.caller)
        )

    def alerts_of(self, caller: Caller, name: str) -> tuple[AlertConfig, ...]:
        """Raises `Forbidden`."""
        return self._owned_target(caller, name).node.agentpool_automation.alerts

    async def failed_check(self, run: Run) -> Failure | None:
        """Why an alert could not check this run's answer, if one could not."""
        if run.origin != ORIGIN:
            return None
        _, checks = (await self._database.read(firings.checks_by_run, [run.id])).get(run.id, ("", ()))
        failed = next((check for check in checks if check.state == "failed"), None)
        return failed and Failure("model_misbehaved", f"Its alert could not be checked. {failed.reason}")

    async def executions(
        self, caller: Caller, name: str, *, triggered: bool = False, after: str | None = None, limit: int = 50
    ) -> Page[Execution]:
        """A node's runs that the caller may see, the newest first."""
        node = self._target(caller, name).node.name
        page = await self._database.read(_list_executions, caller, node, triggered=triggered, after=after, limit=limit)
        await audit.record_listing(self._database, caller, (item.session_id for item in page.items))
        return page

    async def statistics(self, caller: Caller, name: str) -> Statistics:
        """Totals over those of a node's runs that the caller may see."""
        target = self._target(caller, name)
        return await self._database.read(
            _statistics, caller, target, await credential_problem(self._hosts(), target.caller)
        )

    def _target(self, caller: Caller, name: str) -> TriggerTarget:
        host = self._hosts()
        return TriggerTarget.of(host, host.nodes_for(caller)[name])

    def _owned_target(self, caller: Caller, name: str) -> TriggerTarget:
        """A user who may only chat with a node must not set off or silence its alerts."""
        target = self._target(caller, name)
        if target.node.agentpool_automation and not caller.may_see(target.caller.workspace, target.caller.user):
            raise Forbidden(f"The triggers of {name} are for their owner, and the admins of the owner's workspace.")
        return target


def _list_executions(
    connection: Connection, caller: Caller, node: str, *, triggered: bool, after: str | None, limit: int
) -> Page[Execution]:
    page = runs.recent(connection, caller, after=after, limit=limit, node=node, origin=ORIGIN if triggered else None)
    ids = [run.id for run in page.items]
    tools, checked = runs.tool_call_counts(connection, ids), firings.checks_by_run(connection, ids)
    messages = {message.id: message for message in outbox.of_runs(connection, ids)}

    def execution(run: Run) -> Execution:
        firing_id, checks = checked.get(run.id, ("", ()))
        return Execution(
            run_id=run.id,
            session_id=run.session_id,
            origin=run.origin,
            trigger=run.metadata.get("trigger") if run.origin == ORIGIN else None,
            manual=run.origin == ORIGIN and MANUAL in run.metadata,
            status="timed_out" if run.error and run.error.code == "timed_out" else run.status,
            prompt=run.prompt,
            started_at=run.started_at,
            ended_at=run.ended_at,
            duration=(run.ended_at - run.started_at).total_seconds() if run.started_at and run.ended_at else None,
            tools=dict(tools[run.id]),
            output=run.reply and run.reply.content,
            error=run.error,
            usage=run.usage,
            cost=run.usage.cost,
            alert_fired=any(check.state == "fired" for check in checks),
            alerts=[
                _alert_result(check, messages.get(alerts.alert_message_id(firing_id, check.alert))) for check in checks
            ],
        )

    return Page([execution(run) for run in page.items], page.next)


def _alert_result(check: AlertCheck, message: OutboxMessage | None) -> AlertResult:
    delivery = message.status if message else None if check.state == "ok" else "cooldown"
    assert delivery != "held"  # only the notice of an approval is held
    return AlertResult(**asdict(check), delivery=delivery, problem=message.problem if message else None)


def _statistics(
    connection: Connection, caller: Caller, target: TriggerTarget, stopped_because: str | None
) -> Statistics:
    totals = runs.totals(connection, caller, target.node.name)
    paused = is_paused(connection, target.key)
    ended = totals.completed + totals.failed
    upcoming = filter(None, map(_next_run, () if paused or stopped_because else target.triggers.values()))
    return Statistics(
        agent=target.node.name,
        success_rate=totals.completed / ended if ended else None,
        next_run=min(upcoming, default=None),
        paused=paused,
        **asdict(totals),
    )


def _trigger_states(connection: Connection, target: TriggerTarget, stopped_because: str | None) -> list[TriggerState]:
    paused = is_paused(connection, target.key)

    def state(name: str, trigger: TriggerConfig) -> TriggerState:
        timed = trigger if trigger.type == "time" else None
        skip = shared_timestamps.get(connection, target.key.timestamp("skip", name))
        return TriggerState(
            name=name,
            type=trigger.type,
            enabled=trigger.enabled,
            paused=paused,
            stopped_because=stopped_because,
            schedule=timed.schedule if timed else None,
            timezone=timed.effective_timezone if timed else None,
            label=timed.label if timed else None,
            next_run=None if paused or stopped_because else _next_run(trigger),
            skipped_at=skip.at if skip else None,
            skipped_because=skip.note if skip else None,
        )

    return [state(name, trigger) for name, trigger in target.triggers.items()]


def _next_run(trigger: TriggerConfig) -> datetime | None:
    return next(trigger.ticks(now()), None) if trigger.type == "time" and trigger.enabled else None
