"""The one door to triggers, executions and alerts.

What a node has done, and what it will do next.
"""

from __future__ import annotations

import asyncio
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
from agentpool.automation import scheduler as schedules
from agentpool.automation.alerts import letter_id
from agentpool.automation.firings import ORIGIN, Fired, FiringService, TriggerEvent, last_skip
from agentpool.automation.outbox import Outbox
from agentpool.automation.scheduler import TriggerScheduler
from agentpool.automation.targets import TriggerTarget, lapse_of, posts_in
from agentpool.automation.webhooks import WebhookChallenge, delivery_of, read_delivery
from agentpool.errors import Conflict, Failure, Forbidden, InvalidRequest, NotFound
from agentpool.manifest.triggers import TriggerConfig
from agentpool.messages import Usage, now
from agentpool.nodes.node import HostLookup
from agentpool.records import AlertCheck, Page, Run
from agentpool.requests import Caller
from agentpool.runs.runner import Runner
from agentpool.store import outbox, runs, shared_timestamps
from agentpool.store import runs as executions
from agentpool.store.database import Database
from agentpool.store.outbox import OutboxMessage


@dataclass(frozen=True, slots=True, kw_only=True)
class AlertResult(AlertCheck):
    """`delivery` is that of its message, and `problem` says why the last try at sending it failed."""

    delivery: Literal["pending", "sent", "failed", "cooldown"] | None
    problem: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Execution:
    """A run. `duration` is in seconds, `cost` in US dollars, and `tools` counts the calls of each tool."""

    run_id: str
    session_id: str
    origin: str
    trigger: str | None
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
    """`success_rate`, from 0 to 1, and `mean_duration`, in seconds, are those of the runs that completed or failed."""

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
    """`label` is the schedule in plain words. `skipped_at` is when it last fired without starting a run.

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


def recent(
    connection: Connection, caller: Caller, node: str, *, triggered: bool, after: str | None, limit: int
) -> Page[Execution]:
    page = runs.recent(connection, caller, after=after, limit=limit, node=node, origin=ORIGIN if triggered else None)
    ids = [run.id for run in page.items]
    tools, checked = executions.tools_of(connection, ids), executions.checks_of(connection, ids)
    sent = {letter.id: letter for letter in outbox.of_runs(connection, ids)}

    def execution(run: Run) -> Execution:
        firing_id, checks = checked.get(run.id, ("", ()))
        return Execution(
            run_id=run.id,
            session_id=run.session_id,
            origin=run.origin,
            trigger=run.metadata.get("trigger") if run.origin == ORIGIN else None,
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
            alerts=[_result(check, sent.get(letter_id(firing_id, check.alert))) for check in checks],
        )

    return Page([execution(run) for run in page.items], page.next)


def statistics(connection: Connection, caller: Caller, post: TriggerTarget, lapse: str | None) -> Statistics:
    totals = executions.totals(connection, caller, post.node.name)
    paused = shared_timestamps.get(connection, "pause", post.key) is not None
    ended = totals.completed + totals.failed
    upcoming = filter(None, map(_next_run, () if paused or lapse else post.triggers.values()))
    return Statistics(
        agent=post.node.name,
        success_rate=totals.completed / ended if ended else None,
        next_run=min(upcoming, default=None),
        paused=paused,
        **asdict(totals),
    )


def trigger_states(connection: Connection, post: TriggerTarget, lapse: str | None) -> list[TriggerState]:
    paused = shared_timestamps.get(connection, "pause", post.key) is not None

    def state(name: str, trigger: TriggerConfig) -> TriggerState:
        timed = trigger if trigger.type == "time" else None
        skip = last_skip(connection, post.key, name)
        return TriggerState(
            name=name,
            type=trigger.type,
            enabled=trigger.enabled,
            paused=paused,
            stopped_because=lapse,
            schedule=timed.schedule if timed else None,
            timezone=timed.effective_timezone if timed else None,
            label=timed.label if timed else None,
            next_run=None if paused or lapse else _next_run(trigger),
            skipped_at=skip.at if skip else None,
            skipped_because=skip.note if skip else None,
        )

    return [state(name, trigger) for name, trigger in post.triggers.items()]


def _next_run(trigger: TriggerConfig) -> datetime | None:
    return next(trigger.ticks(now()), None) if trigger.type == "time" and trigger.enabled else None


def _result(check: AlertCheck, letter: OutboxMessage | None) -> AlertResult:
    delivery = letter.status if letter else None if check.state == "ok" else "cooldown"
    return AlertResult(**asdict(check), delivery=delivery, problem=letter.problem if letter else None)


MANUAL = "manual"
HANDSHAKE = "It is a handshake of the sender, not an event."


class TriggerService:
    """A method that takes a `Caller` raises `NotFound` for a node that this caller may not use."""

    def __init__(self, database: Database, runner: Runner, hosts: HostLookup, outbox: Outbox) -> None:
        self._database = database
        self._runner = runner
        self._hosts = hosts
        self._firings = FiringService(database, runner, hosts, outbox)
        outbox.packers[alerts.NOTICE] = partial(alerts.pack, hosts)

    @asynccontextmanager
    async def running(self) -> AsyncGenerator[None]:
        """Fire triggers and check alerts. Only a network daemon does."""
        scheduler = TriggerScheduler(self._database, self._hosts, self._firings)
        tasks = [asyncio.create_task(scheduler.serve()), asyncio.create_task(self._firings.serve())]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def fire(
        self, caller: Caller, name: str, *, trigger: str | None = None, input: Any = None, key: str | None = None
    ) -> Run:
        """Start a run of the caller's own, whose alerts are checked. Without `input`, it is a time trigger's.

        A repeat with the same `key` gets the first run. Raises as `Runner.submit` does, and `Forbidden`.
        """
        post = self._managed(caller, name)
        if trigger is not None and trigger not in post.triggers:
            raise InvalidRequest(
                f"trigger: {name} has no trigger {trigger!r}. It has: {', '.join(post.triggers) or 'none'}."
            )
        timed = next((t for n, t in post.triggers.items() if t.type == "time" and trigger in (None, n)), None)
        cause = schedules.cause_at(post, timed, now()) if timed else TriggerEvent(post, trigger or MANUAL, "", None)
        if input is not None:
            cause = replace(cause, input=input, mistake=None)
        elif timed is None:
            raise InvalidRequest("input: Give one, since there is no time trigger to take the prompt from.")
        occasion = json.dumps([MANUAL, caller.workspace, caller.user, key or secrets.token_hex()])
        cause = replace(cause, occasion=occasion, overlap="allow", by=caller)
        fired = await self._firings.request(cause)
        # Without a run, a request with the same key is starting it at this moment.
        return await (self._runner.get(caller, fired.run_id) if fired.run_id else self._runner.submit(cause.request()))

    async def receive(
        self, name: str, trigger: str, headers: Mapping[str, str], body: bytes
    ) -> Fired | WebhookChallenge:
        """Fire a webhook trigger. A repeat of a request fires nothing, and gets the first one's run.

        A sender's handshake is acknowledged and fires nothing.

        Raises:
            NotFound: There is no such trigger, or it is not enabled.
            Forbidden: The signature is wrong.
            InvalidRequest, TooManyRequests, Unavailable: The run was not accepted.
        """
        posts = (post for post in posts_in(self._hosts()).values() if post.node.name == name)
        hooks = [(post, t) for post in posts if (t := post.triggers.get(trigger)) and t.enabled and t.type == "webhook"]
        for post, hook in hooks:
            if delivery_id := delivery_of(hook, headers, body):
                delivery = read_delivery(hook, headers, body)
                if delivery.is_handshake:
                    return delivery.challenge or Fired("skipped", reason=HANDSHAKE)
                default = delivery.text if delivery.payload is None else delivery.payload
                variables = {"body": delivery.text, "payload": delivery.payload}
                cause = TriggerEvent.of(post, hook, delivery.event_id or delivery_id, default, variables)
                return await self._firings.request(cause)
        if hooks:
            raise Forbidden("The signature is missing, wrong or too old.")
        raise NotFound(f"There is no webhook trigger {trigger!r} of {name!r}.")

    async def pause(self, caller: Caller, name: str) -> None:
        """Keep a node's triggers from firing, in all processes, until `resume`. Raises `Forbidden` or `Conflict`."""
        if not (post := self._managed(caller, name)).triggers:
            raise Conflict(f"{name} has no triggers to pause.")
        await self._database.sync(shared_timestamps.advance, "pause", post.key, now(), caller.user)

    async def resume(self, caller: Caller, name: str) -> None:
        """Nothing is made up for. Raises `Forbidden`."""
        await self._database.sync(schedules.end_pause, self._managed(caller, name).key, now())

    async def states(self, caller: Caller, name: str) -> list[TriggerState]:
        """Raises `Forbidden`."""
        post = self._managed(caller, name)
        return await self._database.read(trigger_states, post, lapse_of(self._hosts(), post.caller))

    async def executions(
        self, caller: Caller, name: str, *, triggered: bool = False, after: str | None = None, limit: int = 50
    ) -> Page[Execution]:
        """A node's runs that the caller may see, the newest first."""
        node = self._post(caller, name).node.name
        return await self._database.read(recent, caller, node, triggered=triggered, after=after, limit=limit)

    async def statistics(self, caller: Caller, name: str) -> Statistics:
        """Of a node's runs that the caller may see."""
        post = self._post(caller, name)
        return await self._database.read(statistics, caller, post, lapse_of(self._hosts(), post.caller))

    def _post(self, caller: Caller, name: str) -> TriggerTarget:
        host = self._hosts()
        return TriggerTarget.of(host, host.nodes_for(caller)[name])

    def _managed(self, caller: Caller, name: str) -> TriggerTarget:
        """Whoever may only talk to a node must not set off or silence its alerts."""
        post = self._post(caller, name)
        if post.node.automation and not caller.may_see(post.caller.workspace, post.caller.user):
            raise Forbidden(f"The triggers of {name} are for their owner, and the admins of the owner's workspace.")
        return post
