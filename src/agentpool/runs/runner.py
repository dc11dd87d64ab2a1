"""The one door to runs. Every protocol, the command line and the Python API come through it."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

from pydantic_ai.toolsets import AbstractToolset

from agentpool.agents.auxiliary import AuxiliaryAgent
from agentpool.bus import EventBus
from agentpool.environment.execution import ExecutionEnvironment
from agentpool.errors import Conflict, Failure, InvalidRequest, Unavailable
from agentpool.events import RunWaiting
from agentpool.interrupts import Answer, Interrupt, InterruptKind
from agentpool.nodes.node import AnyNode, HostLookup
from agentpool.records import Cursor, EventRecord, Page, Run, RunStatus
from agentpool.requests import Caller, RunRequest
from agentpool.runs import inputs, resent, segments, transitions
from agentpool.runs import inputs as commands
from agentpool.runs.claims import RunClaim
from agentpool.runs.dispatcher import Dispatcher, RunMaintenance
from agentpool.runs.execution import ConnectionResources
from agentpool.runs.rate_limits import RateLimiter
from agentpool.runs.segments import RunSegment, SegmentStart
from agentpool.runs.traces import Trace, TraceBuilder
from agentpool.store import interrupts, processes, runs, sessions
from agentpool.store.change_topics import ARRIVALS
from agentpool.store.database import NOT_RUNNING, Database
from agentpool.urls import UrlScreen, screen_files

HEARTBEAT = 3


class Runner:
    """A method that takes a `Caller` raises `NotFound` for what that caller may not see."""

    def __init__(self, database: Database, host: HostLookup, dispatcher: type[Dispatcher]) -> None:
        self.bus = EventBus(database)
        self._database = database
        self._host = host
        self._dispatcher = dispatcher(database, self.bus, host)
        self._upkeep = RunMaintenance(database, self.bus, self._dispatcher, host)
        self._rates = RateLimiter()
        self._running = False

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncGenerator[None]:
        async with self._rates.connected(self._host().manifest), self._dispatching():
            yield

    @contextlib.asynccontextmanager
    async def _dispatching(self) -> AsyncGenerator[None]:
        beat = partial(processes.beat, process_id=self._dispatcher.process_id)
        await self._database.write(beat)
        self._database.repeat(beat, HEARTBEAT)
        self._database.on_change, self._database.on_news = self._dispatcher.wake, self._dispatcher.hear
        self._database.on_ending = self._host().observer.metrics.count_ending
        tasks = [asyncio.create_task(self._dispatcher.serve()), asyncio.create_task(self._upkeep.serve())]
        self._running = True
        try:
            yield
        finally:
            await self.drain(0)
            self._running = False
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            self._database.repeat(None)
            with contextlib.suppress(Unavailable):
                await self._database.write(processes.leave, self._dispatcher.process_id)

    async def adopt_orphans(self) -> None:
        """From now on, recover the runs of every process that dies. A network daemon calls this as it starts."""
        await self._dispatcher.enlist()
        self._upkeep.recovers_all = True
        await self._upkeep.round()

    async def drain(self, grace: float) -> None:
        """Refuse new runs and give the others `grace` seconds. Then hand back the detached ones and fail the rest."""
        await self._dispatcher.drain(grace)

    async def any_unfinished(self, since: datetime, until: datetime) -> bool:
        """Whether a run that was accepted between these times has yet to end in this process."""
        return await self._database.read(runs.any_unfinished, self._dispatcher.process_id, since, until)

    @property
    def process_id(self) -> str:
        return self._dispatcher.process_id

    async def living_processes(self) -> set[str]:
        """The ids of the processes that share the database, this one included."""
        return await self._database.read(processes.living)

    async def check_ready(self) -> None:
        """Raises `Unavailable`, with the reason, unless a run would be accepted now."""
        self._check_accepting()
        await self._database.read(processes.living)

    def commands_for(self, caller: Caller) -> list[commands.SlashCommand]:
        """What this caller's request with `commands` understands."""
        return commands.available(self._host(), caller)

    async def submit(
        self,
        request: RunRequest,
        *,
        node: AnyNode | None = None,
        toolsets: Sequence[AbstractToolset[Any]] = (),
        workspace: ExecutionEnvironment | None = None,
    ) -> Run:
        """Store a run, and start it when its session is free.

        `node` stands in for one that is not registered. The caller's connection lends `toolsets` and `workspace`.

        Raises:
            NotFound, InvalidRequest, Conflict, TooManyRequests, Unavailable: The run was not accepted.
        """
        self._check_accepting()
        nodes = self._host().nodes_for(request.caller)
        named = node or nodes[request.node]
        if not any(message.text.strip() or message.files or message.results for message in request.latest):
            raise InvalidRequest("There is nothing to answer: end the input with a user's message or a tool's result.")
        if request.commands and node is None:
            request, node = commands.expand(self._host(), request)
            named = node or nodes[request.node]
        inputs.check(AuxiliaryAgent(named) if request.auxiliary else named, request)
        request = inputs.with_version(named, request)
        await self._rates.count(self._host().manifest, request, stored=request.node not in self._host().registry)
        request = await self._screened(request)
        if resent.may_be_incomplete(request):
            request = await self._database.read(resent.completed, request)
            self._check_accepting()
        if tracing := self._host().observer.tracing:
            request = replace(request, traceparent=request.traceparent or tracing.traceparent())
        lent = ConnectionResources(node, toolsets, workspace) if node or toolsets or workspace else None
        storing = self._database.write(transitions.submit, request, self._dispatcher.room, named.prompt_versions)
        self._dispatcher.submitting += 1
        # A callback, so that a run that was stored is started even if this coroutine is cancelled.
        storing.add_done_callback(partial(self._stored, lent))
        try:
            return _run_of(await asyncio.shield(storing))
        except asyncio.CancelledError:
            storing.add_done_callback(self._abandoned)
            raise

    def follow(self, run: Run, after: Cursor | None = None) -> AsyncGenerator[list[EventRecord]]:
        """A run's events from its start or after a cursor, through any waits, to its ending."""
        if after and after.run_id != run.id:
            raise InvalidRequest("The event cursor belongs to another run.")
        return self.bus.follow_run(run.session_id, after or Cursor(run.id, 0))

    async def answer(
        self,
        caller: Caller,
        answers: Mapping[str, Answer],
        *,
        toolsets: Sequence[AbstractToolset[Any]] = (),
        workspace: ExecutionEnvironment | None = None,
    ) -> RunSegment:
        """Answer interrupts of one run, by their ids. It goes on once none is open.

        Raises:
            Conflict: One of them is no longer open. None of the answers was taken.
            Forbidden: One of them is not this caller's to answer.
        """
        self._check_accepting()
        answering = self._database.sync(transitions.answer, caller, answers, self._dispatcher.process_id)
        answering.add_done_callback(partial(self._answered, ConnectionResources(None, toolsets, workspace)))
        return await asyncio.shield(answering)

    async def answer_open(self, caller: Caller, answers: Mapping[str, Answer]) -> RunSegment:
        """Like `answer`, but interrupts that have already closed are listed in the segment's `late`, not refused.

        If all have closed, the segment is the one after the run's latest answers.
        """
        self._check_accepting()
        answering = self._database.sync(transitions.answer_open, caller, answers, self._dispatcher.process_id)
        answering.add_done_callback(partial(self._answered, ConnectionResources()))
        return await asyncio.shield(answering)

    def why_forbidden(self, caller: Caller, interrupt: Interrupt) -> str | None:
        """Why this caller may not answer an interrupt, or None if they may. Check it before prompting a person."""
        return transitions.objection_to(caller, interrupt)

    async def segment(self, caller: Caller, start: SegmentStart) -> RunSegment:
        return await self._database.read(segments.load, caller, start)

    async def segment_after(self, caller: Caller, interrupt: Interrupt) -> RunSegment:
        """The segment that follows an interrupt's wait, without answering anything."""
        return await self._database.read(segments.load_after, caller, interrupt)

    async def current(self, caller: Caller, session_id: str) -> Run | None:
        """A session's first unfinished run, or else its latest."""
        unfinished = await self.unfinished(caller, session_id)
        return next(iter(unfinished or (await self.recent(caller, session_id=session_id, limit=1)).items), None)

    async def trace(self, run: Run) -> Trace:
        """A run's steps, tool calls and messages. Raises `Conflict` unless it has ended or waits."""
        if run.status in ("queued", "running"):
            raise Conflict(f"The run is {run.status}. Its context is ready once it has ended or waits.")
        builder = TraceBuilder(run)
        async with contextlib.aclosing(self.follow(run)) as batches:
            async for batch in batches:
                for record in batch:
                    builder.add(record.event)
                    if isinstance(record.event, RunWaiting) and record.position >= run.position:
                        return builder.trace
        return builder.trace

    async def decide(self, caller: Caller, answers: Mapping[str, Answer]) -> None:
        """Like `answer`, also for an approver who sees the interrupts by role, and nothing else of their run."""
        self._check_accepting()
        deciding = self._database.sync(transitions.decide, caller, answers, self._dispatcher.process_id)
        deciding.add_done_callback(lambda _: self._dispatcher.wake())
        await asyncio.shield(deciding)

    async def cancel(self, caller: Caller, run_id: str) -> Run:
        """Stop a run. A running one ends a moment later; one that has ended stays as it is."""
        run = await self.get(caller, run_id)
        return await self._cancel(run, only_bound=False) or run

    async def release(self, run: Run) -> None:
        """The run's caller has left. Cancel it, unless it is detached or waits for an answer."""
        try:
            await self._cancel(run, only_bound=True)
        except Unavailable:
            self._dispatcher.release_later(run)

    async def abandon(self, run: Run, failure: Failure) -> None:
        """Fail a run if it waits, because whoever asked has gone."""
        abandoning = self._database.write(transitions.abandon, run.id, failure)
        abandoning.add_done_callback(lambda _: self._dispatcher.wake(run.session_id))
        await asyncio.shield(abandoning)

    async def get(self, caller: Caller, run_id: str) -> Run:
        return await self._database.read(runs.get, caller, run_id)

    async def outputs(self, caller: Caller, ids: Sequence[str]) -> dict[str, resent.RunOutput]:
        """The runs that gave out these ids of messages and calls. Ids that are unknown are left out."""
        return await self._database.read(resent.outputs_by_id, caller, ids)

    async def unfinished(self, caller: Caller, session: str | None = None) -> list[Run]:
        """The runs that have not ended, in their order: a session's, or those of all the caller's sessions."""
        if session is None:
            return await self._database.read(runs.unfinished_for, caller)
        found = await self._database.read(sessions.get, caller, session)
        return [await self.get(caller, run.id) for run in await self._database.read(runs.line_of, found.id)]

    async def recent(
        self,
        caller: Caller,
        *,
        session_id: str | None = None,
        node: str | None = None,
        origin: str | None = None,
        status: RunStatus | None = None,
        changed_since: datetime | None = None,
        after: str | None = None,
        limit: int = 50,
    ) -> Page[Run]:
        """Runs, the newest first. A run changes when it is stored, starts, asks something or ends."""
        equal = {"session_id": session_id, "node": node, "origin": origin, "status": status}
        return await self._database.read(
            runs.recent, caller, after=after, limit=limit, changed_since=changed_since, **equal
        )

    async def count(self, caller: Caller, **filters: Any) -> int:
        """How many runs `recent` has for these filters, on all its pages."""
        return await self._database.read(runs.count, caller, **filters)

    async def interrupt(self, caller: Caller, interrupt_id: str) -> Interrupt:
        return await self._database.read(interrupts.get, caller, interrupt_id)

    async def interrupts_of(self, caller: Caller, run_id: str) -> list[Interrupt]:
        """All that a run has asked, answered or not, the oldest first."""
        return await self._database.read(interrupts.of_run, (await self.get(caller, run_id)).id)

    async def open_interrupts(
        self,
        caller: Caller,
        *,
        kind: InterruptKind | None = None,
        session_id: str | None = None,
        after: str | None = None,
        limit: int = 50,
    ) -> Page[Interrupt]:
        """What runs are waiting for, the oldest first."""
        return await self._database.read(
            interrupts.open_for, caller, kind=kind, session_id=session_id, after=after, limit=limit
        )

    async def _screened(self, request: RunRequest) -> RunRequest:
        server = self._host().manifest.server
        screen, new = UrlScreen(server.allow_private_urls), len(request.latest if request.resent else request.messages)
        messages = await screen_files(request.messages, new, screen, server.max_body_size)
        self._check_accepting()  # a download takes time
        return replace(request, messages=messages)

    def _check_accepting(self) -> None:
        if not self._running:
            raise Unavailable(NOT_RUNNING)
        if self._dispatcher.draining:
            raise Unavailable("The server is shutting down. Try again in a moment.")

    def _stored(self, attachments: ConnectionResources | None, storing: asyncio.Future[RunClaim | Run]) -> None:
        self._dispatcher.submitting -= 1
        if storing.exception():
            return
        stored = storing.result()
        if attachments:
            self._dispatcher.attachments[_run_of(stored).id] = attachments
        if isinstance(stored, RunClaim):
            self._dispatcher.start(stored)
        else:
            self._dispatcher.wake(stored.session_id)
            self.bus.wake(ARRIVALS)

    def _abandoned(self, storing: asyncio.Future[RunClaim | Run]) -> None:
        if self._running and not storing.exception():
            self._cancel(_run_of(storing.result()), only_bound=True)

    def _answered(self, lent: ConnectionResources, answering: asyncio.Future[RunSegment]) -> None:
        if not answering.exception():
            run = answering.result().run
            if lent.toolsets or lent.workspace:  # the connection that lent before may have gone
                had = self._dispatcher.attachments.get(run.id, lent)
                both = ConnectionResources(had.node, lent.toolsets or had.toolsets, lent.workspace or had.workspace)
                self._dispatcher.attachments[run.id] = both
            self._dispatcher.wake(run.session_id)

    def _cancel(self, run: Run, *, only_bound: bool) -> asyncio.Future[Run | None]:
        cancelling = self._database.write(transitions.cancel, run.id, only_bound=only_bound)
        cancelling.add_done_callback(lambda _: self._dispatcher.wake(run.session_id))
        return asyncio.shield(cancelling)


def _run_of(stored: RunClaim | Run) -> Run:
    return stored.run if isinstance(stored, RunClaim) else stored
