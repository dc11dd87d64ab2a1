"""From a trigger's firing to its run, and from the run's ending to its alerts.

Each step leaves enough in the store for any process to take the next, and only one of them gets to take it.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Literal
from urllib.parse import unquote

from sqlalchemy import Connection

from agentpool.automation import alerts
from agentpool.automation.loops import IDLE, keep_doing
from agentpool.automation.outbox import Outbox, digest
from agentpool.automation.targets import TriggerTarget, lapse_of, posts_in
from agentpool.errors import AgentPoolError, Forbidden, InvalidRequest, NotFound, RunError, TooManyRequests, Unavailable
from agentpool.interrupts import Interrupt
from agentpool.manifest.triggers import Overlap, TriggerConfig, name_of
from agentpool.messages import Message, as_text, now
from agentpool.nodes.node import HostLookup
from agentpool.requests import Caller, RunRequest
from agentpool.runs.runner import Runner
from agentpool.store import firings, interrupts, runs, shared_timestamps
from agentpool.store import outbox as letters
from agentpool.store.database import Database
from agentpool.store.firings import Firing

logger = logging.getLogger(__name__)

ORIGIN = "trigger"
LEASE = timedelta(seconds=5)
"""How long a process has to start a firing's run before another tries. The run's key keeps it from starting twice."""
LONGEST_QUEUE = 1000
WATCH_EVERY = 0.25
STRANGERS_AFTER = timedelta(minutes=1)
"""A replica that does not know a firing's node leaves it to the others for this long: it may have yet to reload."""
KEEP = timedelta(days=7)

OVERLAPPED = "Its last run was unfinished."
QUEUE_FULL = f"{LONGEST_QUEUE} of its runs were already queued."
PAUSED = "The agent's triggers were paused."


@dataclass(frozen=True, slots=True)
class Fired:
    """`run_id` is null unless the run has `started`."""

    status: Literal["started", "queued", "skipped"]
    run_id: str | None = None
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class TriggerEvent:
    """Why a run is to start."""

    post: TriggerTarget
    trigger: str
    occasion: str
    """Tells this firing from the trigger's others, and is the same in every process."""
    input: Any
    overlap: Overlap = "allow"
    by: Caller | None = None
    """Who asked for it in person. The run is then theirs, and no pause holds it back."""
    mistake: str | None = None
    """Why no input could be made. It is then empty, which the runner would refuse."""
    roles: tuple[str, ...] | None = None
    """In place of the owner's, for a trigger whose input comes from outside."""

    @classmethod
    def of(
        cls, post: TriggerTarget, trigger: TriggerConfig, occasion: str, default: Any, variables: Mapping[str, Any]
    ) -> TriggerEvent:
        roles = None if trigger.type == "time" else trigger.roles
        cause = cls(post, name_of(trigger), occasion, default, trigger.overlap, roles=roles)
        if trigger.template is None:
            return cause
        from agentpool.graphs.templates import render

        try:
            return replace(cause, input=render(trigger.template, variables))
        except RunError as error:
            return replace(cause, input="", mistake=str(error))

    @property
    def firing_id(self) -> str:
        return digest(self.post.key, self.trigger, self.occasion)

    def request(self) -> RunRequest:
        owner = self.post.caller if self.roles is None else replace(self.post.caller, roles=self.roles)
        return RunRequest(
            node=self.post.node.name,
            messages=(Message.user(as_text(self.input)),),
            data=None if isinstance(self.input, str) else self.input,
            caller=self.by or owner,
            detached=True,
            origin=ORIGIN,
            metadata={"trigger": self.trigger},
            idempotency_key=f"{ORIGIN} {self.firing_id}",
        )


Admitted = Firing | Fired
"""A firing whose run is for this process to start now, or else all that there is to say."""


def last_skip(connection: Connection, post: str, trigger: str) -> shared_timestamps.SharedTimestamp | None:
    return shared_timestamps.get(connection, "skip", f"{trigger} {post}")


def note_skip(connection: Connection, post: str, trigger: str, reason: str) -> Fired:
    shared_timestamps.advance(connection, "skip", f"{trigger} {post}", now(), reason)
    return Fired("skipped", reason=reason)


def vacate(connection: Connection, post: str) -> None:
    """Leave nothing for the next node of this name: no firing, unsent message, cooldown, pause or missed tick."""
    firings.abandon(connection, post)
    letters.recall(connection, alerts.NOTICE, post, "Its agent was deleted.")
    shared_timestamps.forget(connection, post)


def admit(connection: Connection, cause: TriggerEvent) -> Admitted:
    """Store a firing, unless it is known, paused or overlaps."""
    post, trigger = cause.post.key, cause.trigger
    if known := firings.by_id(connection, cause.firing_id):
        return Fired("started", known.run_id) if known.run_id else Fired("queued")
    if cause.by is None and shared_timestamps.get(connection, "pause", post):
        return note_skip(connection, post, trigger, PAUSED)
    at_once = cause.overlap == "allow" or cause.mistake
    ahead = 0 if at_once else firings.count_unfinished(connection, post, trigger)
    if ahead and cause.overlap == "skip":
        return note_skip(connection, post, trigger, OVERLAPPED)
    if ahead > LONGEST_QUEUE:
        return note_skip(connection, post, trigger, QUEUE_FULL)
    firing = Firing(cause.firing_id, post, trigger, ahead > 0, now() if ahead else now() + LEASE)
    firings.insert(connection, firing, cause.request())
    return Fired("queued") if ahead else firing


class FiringService:
    def __init__(self, database: Database, runner: Runner, hosts: HostLookup, outbox: Outbox) -> None:
        self._database = database
        self._runner = runner
        self._hosts = hosts
        self._outbox = outbox
        self._news = asyncio.Event()
        self._next_prune = now() + timedelta(hours=1)

    async def serve(self) -> None:
        await keep_doing("follow the triggered runs", self._round, self._news)

    async def request(self, cause: TriggerEvent) -> Fired:
        """For a caller who is there to be told. Raises as `Runner.submit` does, and then nothing has fired."""
        if cause.mistake:
            raise InvalidRequest(cause.mistake)
        admitted = await self._database.sync(admit, cause)
        self._news.set()
        if isinstance(admitted, Fired):
            return admitted
        try:
            run = await self._runner.submit(cause.request())
        except AgentPoolError:
            await self._database.write(firings.withdraw, admitted.id)
            raise
        await self._database.write(firings.started, admitted.id, run.id)
        return Fired("started", run.id)

    async def launch(self, cause: TriggerEvent, admitted: Admitted) -> None:
        """For a trigger that no one waits on. A run that is refused counts as a failed check."""
        if isinstance(admitted, Firing):
            await (self._refuse(admitted, cause.mistake) if cause.mistake else self._start(admitted, cause.request()))
        elif admitted.reason not in (None, PAUSED):
            logger.warning("Skipped the trigger %s of %s. %s", cause.trigger, cause.post.node.name, admitted.reason)
        self._news.set()

    async def _start(self, firing: Firing, request: RunRequest) -> None:
        try:
            host, caller = self._hosts(), request.caller
            is_local = (caller.user, caller.workspace) == (host.local_caller.user, host.local_caller.workspace)
            # The manifest's own triggers have the roles that it gives them, and depend on no key.
            if not (is_local and request.node in host.registry) and (lapse := lapse_of(host, caller)):
                raise Forbidden(lapse)
            run = await self._runner.submit(request)
        except (TooManyRequests, Unavailable):  # it is tried again when its lease is over
            pass
        except AgentPoolError as error:
            await self._refuse(firing, str(error))
        else:
            await self._database.write(firings.started, firing.id, run.id)

    async def _refuse(self, firing: Firing, reason: str) -> None:
        logger.warning("The trigger %s of %s started no run. %s", firing.trigger, firing.post.split()[0], reason)
        host = self._hosts()
        post, reason = posts_in(host).get(firing.post), host.redact(reason)

        def refuse(connection: Connection) -> None:
            note_skip(connection, firing.post, firing.trigger, reason)
            alerts.settle(connection, host, post, firing, reason)

        await self._database.write(refuse)
        self._outbox.wake()

    async def _round(self) -> float:
        if now() > self._next_prune:
            self._next_prune = now() + timedelta(hours=1)
            await self._database.write(_prune)
        if not (found := await self._database.read(firings.all_open)):
            return IDLE
        posts = posts_in(self._hosts())
        busy: set[tuple[str, str]] = set()
        for firing in found:
            line = firing.post, firing.trigger
            try:
                await self._tend(firing, posts.get(firing.post), firing.in_turn and line in busy)
            except Unavailable:
                raise
            except Exception:  # one firing must not hold up the others
                logger.exception("Cannot follow up the trigger %s of %s", firing.trigger, firing.post.split()[0])
            if not firing.ended_at:
                busy.add(line)
        return WATCH_EVERY if any(firing.status != "waiting" for firing in found) else 1

    async def _tend(self, firing: Firing, post: TriggerTarget | None, held_up: bool) -> None:
        host = self._hosts()
        name, _, workspace = firing.post.partition(" ")
        known = host.node(unquote(workspace), name) is not None
        if not known and now() - (firing.ended_at or firing.due_at) < STRANGERS_AFTER:
            return
        if firing.run_id is None:
            due = not held_up and firing.due_at <= now()
            if due and (request := await self._database.write(firings.take, firing, now() + LEASE)):
                await self._start(firing, request)
        elif firing.ended_at:
            if run := await self._database.read(runs.by_id, firing.run_id):
                await self._database.write(alerts.settle, host, post, firing, run)
                self._outbox.wake()
        elif firing.status == "waiting" and post and post.address("trigger", firing.trigger) in post.channels:
            for asked in await self._database.read(_untold, firing.run_id):
                with suppress(NotFound):  # deleted with its session
                    await self._outbox.post(alerts.waiting_letter(host, post, firing, asked))


def _untold(connection: Connection, run_id: str) -> list[Interrupt]:
    asked = interrupts.open_in(connection, run_id)
    told = letters.known(connection, [interrupt.id for interrupt in asked])
    return [interrupt for interrupt in asked if interrupt.id not in told]


def _prune(connection: Connection) -> None:
    for table in (firings, letters, shared_timestamps):
        table.prune(connection, now() - KEEP)
