"""What a node has done, and what it will do next."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any, Literal

from sqlalchemy import Connection

from agentpool.automation.alerts import letter_id
from agentpool.automation.firings import ORIGIN, last_skip
from agentpool.automation.posts import TriggerTarget
from agentpool.errors import Failure
from agentpool.manifest.triggers import TriggerConfig
from agentpool.messages import Usage, now
from agentpool.requests import Caller
from agentpool.store import Page, Run, executions, letters, marks, runs
from agentpool.store.letters import OutboxMessage
from agentpool.store.records import AlertCheck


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
    sent = {letter.id: letter for letter in letters.of_runs(connection, ids)}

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
    paused = marks.get(connection, "pause", post.key) is not None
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
    paused = marks.get(connection, "pause", post.key) is not None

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
