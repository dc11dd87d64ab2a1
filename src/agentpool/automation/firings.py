"""A firing is one occurrence of a trigger: it is admitted, its run starts, and then the run's alerts are checked.

Each step is stored, so that any process can take the next one, and exactly one does.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Literal
from urllib.parse import quote

from sqlalchemy import Connection

from agentpool.automation import alerts
from agentpool.automation.outbox import Outbox
from agentpool.automation.polling import IDLE_INTERVAL, poll_forever
from agentpool.automation.targets import TargetKey, TriggerTarget, all_targets, credential_problem
from agentpool.errors import (
    AgentPoolError,
    BudgetExceeded,
    Forbidden,
    InvalidRequest,
    NotFound,
    RunError,
    TooManyRequests,
    Unavailable,
)
from agentpool.ids import stable_id
from agentpool.interrupts import Interrupt
from agentpool.manifest.triggers import Overlap, TriggerConfig, effective_name
from agentpool.messages import Message, as_text, now
from agentpool.nodes.node import HostLookup
from agentpool.requests import Caller, RunRequest
from agentpool.runs.runner import Runner
from agentpool.store import firings, interrupts, outbox, runs, shared_timestamps
from agentpool.store.database import Database
from agentpool.store.firings import Firing

logger = logging.getLogger(__name__)

ORIGIN = "trigger"
LEASE = timedelta(seconds=5)
"""How long a process has to start a firing's run before another tries. An idempotency key prevents a second run."""
MAX_QUEUED = 1000
ACTIVE_INTERVAL = 0.25
"""Seconds between polls while a triggered run is queued or running."""
WAITING_INTERVAL = 1
"""Seconds between polls while all triggered runs wait for answers."""
UNKNOWN_NODE_GRACE = timedelta(minutes=1)
"""A replica that does not know a firing's node leaves it to the others for this long: it may have yet to reload."""
PRUNE_INTERVAL = timedelta(hours=1)
RETENTION = timedelta(days=7)

OVERLAPPED = "Its last run was unfinished."
QUEUE_FULL = f"{MAX_QUEUED} of its runs were already queued."
PAUSED = "The agent's triggers were paused."


@dataclass(frozen=True, slots=True)
class Fired:
    """The result of firing a trigger. `run_id` is null unless the run has `started`."""

    status: Literal["started", "queued", "skipped"]
    run_id: str | None = None
    reason: str | None = None


Admission = Firing | Fired
"""A firing whose run this process must start now, or else the final result."""


@dataclass(frozen=True, slots=True)
class TriggerEvent:
    """One occurrence of a trigger: a tick, a changed file, a webhook delivery or a manual request."""

    target: TriggerTarget
    trigger: str
    event_id: str
    """Unique among the trigger's events, and the same in every process."""
    input: Any
    overlap: Overlap = "allow"
    requested_by: Caller | None = None
    """The user who fired the trigger manually. The run is then theirs, and starts even during a pause."""
    template_error: str | None = None
    """Why the template gave no input. `input` is then empty, which the runner would refuse."""
    roles: tuple[str, ...] | None = None
    """Replace the owner's roles, for a trigger whose input comes from outside."""

    @classmethod
    def of(
        cls, target: TriggerTarget, trigger: TriggerConfig, event_id: str, default: Any, variables: Mapping[str, Any]
    ) -> TriggerEvent:
        """The input is the trigger's template rendered with `variables`, or `default` if it has no template."""
        roles = None if trigger.type == "time" else trigger.roles
        event = cls(target, effective_name(trigger), event_id, default, trigger.overlap, roles=roles)
        if trigger.template is None:
            return event
        from agentpool.graphs.templates import render  # Jinja is slow to import

        try:
            return replace(event, input=render(trigger.template, variables))
        except RunError as error:
            return replace(event, input="", template_error=str(error))

    @property
    def firing_id(self) -> str:
        # Stored ids were made this way. With any other form, a delivery that is repeated after an upgrade fires again.
        workspace, node = self.target.key
        return stable_id(f"{node} {quote(workspace)}", self.trigger, self.event_id)

    def request(self) -> RunRequest:
        owner = self.target.caller if self.roles is None else replace(self.target.caller, roles=self.roles)
        return RunRequest(
            node=self.target.node.name,
            messages=(Message.user(as_text(self.input)),),
            data=None if isinstance(self.input, str) else self.input,
            caller=self.requested_by or owner,
            detached=True,
            origin=ORIGIN,
            metadata={"trigger": self.trigger} | ({"manual": True} if self.requested_by else {}),
            idempotency_key=f"{ORIGIN} {self.firing_id}",
        )


def admit(connection: Connection, event: TriggerEvent) -> Admission:
    """Store a firing for the event, unless it has one, its node is paused, or the overlap rule skips it."""
    key, trigger = event.target.key, event.trigger
    shared_timestamps.lock_node(connection, *key)
    if known := firings.by_id(connection, event.firing_id):
        return Fired("started", known.run_id) if known.run_id else Fired("queued")
    if event.requested_by is None and is_paused(connection, key):
        return record_skip(connection, key, trigger, PAUSED)
    ignores_overlap = event.overlap == "allow" or event.template_error
    ahead = 0 if ignores_overlap else firings.count_unfinished(connection, *key, trigger)
    if ahead and event.overlap == "skip":
        return record_skip(connection, key, trigger, OVERLAPPED)
    if ahead > MAX_QUEUED:
        return record_skip(connection, key, trigger, QUEUE_FULL)
    firing = Firing(event.firing_id, *key, trigger, in_turn=ahead > 0, due_at=now() if ahead else now() + LEASE)
    firings.insert(connection, firing, event.request())
    return Fired("queued") if ahead else firing


def is_paused(connection: Connection, key: TargetKey) -> bool:
    return shared_timestamps.get(connection, key.timestamp("pause")) is not None


def record_skip(connection: Connection, key: TargetKey, trigger: str, reason: str) -> Fired:
    shared_timestamps.advance(connection, key.timestamp("skip", trigger), now(), reason)
    return Fired("skipped", reason=reason)


def clear_target(connection: Connection, key: TargetKey) -> None:
    """Leave nothing for the next node of this name: no firing, pending notice, cooldown, pause or missed tick."""
    shared_timestamps.lock_node(connection, *key)
    firings.close_for_node(connection, *key)
    outbox.fail_for_node(connection, *key, "Its agent was deleted.")
    shared_timestamps.remove_for_node(connection, *key)


class FiringService:
    """Starts the runs of firings and checks their alerts, including firings that other processes left behind."""

    def __init__(self, database: Database, runner: Runner, hosts: HostLookup, outbox: Outbox) -> None:
        self._database = database
        self._runner = runner
        self._hosts = hosts
        self._outbox = outbox
        self._wakeup = asyncio.Event()
        self._next_prune = now() + PRUNE_INTERVAL

    async def serve(self) -> None:
        await poll_forever("follow the triggered runs", self._poll, self._wakeup)

    async def fire(self, event: TriggerEvent) -> Fired:
        """Fire for a client that awaits the result. Raises as `Runner.submit` does, and then nothing has fired."""
        if event.template_error:
            raise InvalidRequest(event.template_error)
        admission = await self._database.sync(admit, event)
        self._wakeup.set()
        if isinstance(admission, Fired):
            return admission
        try:
            run = await self._runner.submit(event.request())
        except AgentPoolError:
            await self._database.write(firings.remove_unstarted, admission.id)
            raise
        await self._database.write(firings.attach_run, admission.id, run.id)
        return Fired("started", run.id)

    async def start_unattended(self, event: TriggerEvent, admission: Admission) -> None:
        """Start the run of an admitted event that has no client. A refused run counts as a failed alert check."""
        if isinstance(admission, Fired):
            if admission.reason not in (None, PAUSED):
                node = event.target.node.name
                logger.warning("Skipped the trigger %s of %s. %s", event.trigger, node, admission.reason)
        elif event.template_error:
            await self._close_without_run(admission, event.template_error)
        else:
            await self._start_run(admission, event.request())
        self._wakeup.set()

    async def _start_run(self, firing: Firing, request: RunRequest) -> None:
        try:
            host, caller = self._hosts(), request.caller
            is_local = (caller.user, caller.workspace) == (host.local_caller.user, host.local_caller.workspace)
            # The manifest's own triggers have the roles that it gives them, and depend on no key.
            needs_key = not (is_local and request.node in host.registry)
            if needs_key and (problem := await credential_problem(host, caller)):
                raise Forbidden(problem)
            run = await self._runner.submit(request)
        except BudgetExceeded as error:  # a retry would start the run up to a month late
            await self._close_without_run(firing, str(error))
        except (TooManyRequests, Unavailable):  # retried when the lease expires
            pass
        except AgentPoolError as error:
            await self._close_without_run(firing, str(error))
        else:
            await self._database.write(firings.attach_run, firing.id, run.id)

    async def _close_without_run(self, firing: Firing, reason: str) -> None:
        logger.warning("The trigger %s of %s started no run. %s", firing.trigger, firing.node, reason)
        host, key = self._hosts(), TargetKey(firing.workspace, firing.node)
        target, reason = all_targets(host).get(key), host.redact(reason)

        def close(connection: Connection) -> None:
            record_skip(connection, key, firing.trigger, reason)
            alerts.check_and_close(connection, host, target, firing, reason)

        await self._database.write(close)
        self._outbox.wake()

    async def _poll(self) -> float:
        if now() > self._next_prune:
            self._next_prune = now() + PRUNE_INTERVAL
            await self._database.write(_prune)
        if not (open_firings := await self._database.read(firings.all_open)):
            return IDLE_INTERVAL
        targets = all_targets(self._hosts())
        busy: set[tuple[TargetKey, str]] = set()
        for firing in open_firings:
            key = TargetKey(firing.workspace, firing.node)
            try:
                await self._advance(firing, targets.get(key), firing.in_turn and (key, firing.trigger) in busy)
            except Unavailable:
                raise
            except Exception:  # one firing must not hold up the others
                logger.exception("Cannot follow up the trigger %s of %s", firing.trigger, firing.node)
            if not firing.ended_at:
                busy.add((key, firing.trigger))
        return WAITING_INTERVAL if all(firing.status == "waiting" for firing in open_firings) else ACTIVE_INTERVAL

    async def _advance(self, firing: Firing, target: TriggerTarget | None, is_blocked: bool) -> None:
        """Take a firing's next step, if one is due."""
        host = self._hosts()
        is_known = host.node(firing.workspace, firing.node) is not None
        if not is_known and now() - (firing.ended_at or firing.due_at) < UNKNOWN_NODE_GRACE:
            return
        if firing.run_id is None:
            is_due = not is_blocked and firing.due_at <= now()
            if is_due and (request := await self._database.write(firings.lease, firing, now() + LEASE)):
                await self._start_run(firing, request)
        elif firing.ended_at:
            if run := await self._database.read(runs.by_id, firing.run_id):
                await self._database.write(alerts.check_and_close, host, target, firing, run)
                self._outbox.wake()
        elif firing.status == "waiting" and target and target.key.address("trigger", firing.trigger) in target.channels:
            for interrupt in await self._database.read(_unreported_interrupts, firing.run_id):
                with suppress(NotFound):  # the run was deleted with its session
                    await self._outbox.enqueue(alerts.waiting_message(host, target, firing, interrupt))


def _unreported_interrupts(connection: Connection, run_id: str) -> list[Interrupt]:
    unanswered = interrupts.open_in_run(connection, run_id)
    reported = outbox.existing_ids(connection, [interrupt.id for interrupt in unanswered])
    return [interrupt for interrupt in unanswered if interrupt.id not in reported]


def _prune(connection: Connection) -> None:
    for table in (firings, outbox, shared_timestamps):
        table.prune(connection, now() - RETENTION)
