"""The entry point to runs, for every protocol, the command line and the Python API."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

from pydantic_ai.toolsets import AbstractToolset
from sqlalchemy import Connection

from agentpool.agents.agent import Agent, AuxiliaryAgent
from agentpool.agents.memory import estimate_input_tokens
from agentpool.bus import EventBus
from agentpool.cancellation import in_background
from agentpool.environment.execution import ExecutionEnvironment
from agentpool.errors import Conflict, Failure, InvalidRequest, NotFound, Unavailable
from agentpool.events import RunWaiting
from agentpool.interrupts import Answer, Interrupt, InterruptKind
from agentpool.messages import Message
from agentpool.nodes.node import AnyNode, HostLookup, with_parts
from agentpool.records import Cursor, EventRecord, Page, Run, RunStatus
from agentpool.requests import Caller, RunRequest
from agentpool.runs import approvals, inputs, replacements, resent, segments, steering, transitions
from agentpool.runs.dispatcher import Dispatcher, RunMaintenance
from agentpool.runs.execution import ConnectionResources
from agentpool.runs.files import FileService
from agentpool.runs.limits import RateLimiter
from agentpool.runs.segments import RunSegment, SegmentStart
from agentpool.runs.traces import Trace, TraceBuilder
from agentpool.runs.transitions import RunClaim
from agentpool.store import audit, interrupts, processes, runs, search, sessions
from agentpool.store.database import NEW_INTERRUPTS, NEW_RUNS, NOT_RUNNING, Database

HEARTBEAT_INTERVAL = 3


class Runner:
    """Submits, answers, follows, cancels and finds runs.

    A method that takes a `Caller` raises `NotFound` for what that caller may not see.
    """

    def __init__(self, database: Database, host: HostLookup, dispatcher: type[Dispatcher]) -> None:
        self.bus = EventBus(database)
        self.files = FileService(database, self.bus)
        self._database = database
        self._host = host
        self._dispatcher = dispatcher(database, self.bus, host)
        self._maintenance = RunMaintenance(database, self.bus, self._dispatcher, host)
        self._rates = RateLimiter()
        self._running = False

    @property
    def process_id(self) -> str:
        return self._dispatcher.process_id

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncGenerator[None]:
        """Accept and execute runs while the context is open."""
        async with (
            self._rates.connected(self._host().manifest),
            self._registered(),
            in_background(
                self._dispatcher.serve(), self._maintenance.serve(), search.index_continuously(self._database)
            ),
        ):
            self._running = True
            try:
                yield
            finally:
                await self.drain(0)
                self._running = False

    async def adopt_orphans(self) -> None:
        """From now on, recover the runs of every process that dies. A network daemon calls this as it starts."""
        await self._dispatcher.join_replicas()
        self._maintenance.recovers_all = True
        await self._maintenance.run_once()

    async def drain(self, grace: float) -> None:
        """Refuse new runs, and give the others `grace` seconds. Then requeue the detached runs and fail the rest."""
        await self._dispatcher.drain(grace)

    async def any_unfinished(self, since: datetime, until: datetime) -> bool:
        """Whether this process has an unfinished run that was accepted between these times."""
        return await self._database.read(runs.any_unfinished, self.process_id, since, until)

    async def living_processes(self) -> set[str]:
        """The ids of the processes that share the database, this one included."""
        return await self._database.read(processes.live_ids)

    async def check_ready(self) -> None:
        """Raises `Unavailable`, with the reason, unless a run would be accepted now."""
        self._check_accepting()
        await self._database.check_writable()

    def commands_for(self, caller: Caller) -> list[inputs.SlashCommand]:
        """The slash commands that this caller can use in a request with `commands`."""
        return inputs.available_commands(self._host(), caller)

    def estimate_tokens(self, request: RunRequest) -> int:
        """The size of a request's input without its session's history. For a team it is the largest of a member's."""
        node = self._host().nodes_for(request.caller)[request.node]
        request = inputs.with_prompt_version(node, request)
        agents = [node] if isinstance(node, Agent) else [p for p in with_parts([node]) if isinstance(p, Agent)]
        return max([agent.estimate_tokens(request) for agent in agents] or [estimate_input_tokens(request)])

    async def submit(
        self,
        request: RunRequest,
        *,
        node: AnyNode | None = None,
        toolsets: Sequence[AbstractToolset[Any]] = (),
        environment: ExecutionEnvironment | None = None,
    ) -> Run:
        """Store a run, and start it when its session is free.

        `node` is for a node that is not registered. The caller's connection supplies `toolsets` and `environment`.

        Raises:
            NotFound, InvalidRequest, Conflict, TooManyRequests, Unavailable: The run was not accepted.
        """
        self._check_accepting()
        host = self._host()
        nodes = host.nodes_for(request.caller)
        named = node or nodes[request.node]
        if not any(message.text.strip() or message.files or message.results for message in request.latest):
            raise InvalidRequest("There is nothing to answer: end the input with a user's message or a tool's result.")
        if request.commands and node is None:
            request, node = inputs.expand_command(host, request)
            named = node or nodes[request.node]
        inputs.check_size(host.manifest.server, named, request)
        inputs.check_contract(AuxiliaryAgent(named) if request.auxiliary else named, request)
        request = inputs.with_prompt_version(named, request)
        await self._rates.count(host.manifest, request, stored=request.node not in host.registry)
        if any(message.files or message.results for message in request.messages):
            request = await inputs.with_screened_files(host.manifest.server, request)
        if request.session and request.session.startswith("ses_") and request.session.isprintable():
            await audit.record_reads(self._database, request.caller, request.session)  # the model may repeat it
        if request.replace_from is not None:
            await self._database.read(replacements.check_replaceable, request)
        if resent.may_lack_calls(request):
            request = await self._database.read(resent.restore_calls, request)
        self._check_accepting()  # the steps above may have taken time
        if tracing := host.observer.tracing:
            request = replace(request, traceparent=request.traceparent or tracing.traceparent())
        resources = ConnectionResources(node, toolsets, environment) if node or toolsets or environment else None
        storing = self._database.write(transitions.submit, request, self._dispatcher.capacity, named.prompt_versions)
        self._dispatcher.submitting += 1
        # A callback, so that a stored run starts even if this coroutine is cancelled.
        storing.add_done_callback(partial(self._on_stored, resources))
        try:
            return _run_of(await asyncio.shield(storing))
        except asyncio.CancelledError:
            storing.add_done_callback(self._cancel_abandoned)
            raise

    async def steer(self, caller: Caller, run_id: str, message: Message, *, key: str | None = None) -> Run:
        """Store a message that the run's model sees at its next request. A repeat with the same `key` adds nothing.

        Raises:
            Conflict: The run has ended, or carries out a command.
            NotFound, Forbidden, InvalidRequest, TooManyRequests, Unavailable: The message was not accepted.
        """
        self._check_accepting()
        run = await self.get(caller, run_id)
        host = self._host(run)
        node = self._dispatcher.resources.get(run.id, ConnectionResources()).node or host.nodes_for(caller)[run.node]
        if not (message.text.strip() or message.files):
            raise InvalidRequest("The message is empty.")
        request = RunRequest(node=run.node, messages=(message,), caller=caller, origin=run.origin)
        inputs.check_size(host.manifest.server, node, request)
        inputs.check_contract(node, request)
        await self._rates.count(host.manifest, request, stored=run.node not in host.registry)
        if message.files:
            [message] = (await inputs.with_screened_files(host.manifest.server, request)).messages
        limit = host.manifest.limits.queued_runs_per_session
        needs_hooks = any(layer.before for layer in (*host.middleware, *node.middleware))
        return await self._database.sync(
            steering.accept, caller, run.id, message, key=key, limit=max(limit, 1), needs_hooks=needs_hooks
        )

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
        environment: ExecutionEnvironment | None = None,
    ) -> RunSegment:
        """Answer interrupts of one run, by id, and return the segment that follows. The run resumes once none is open.

        Raises:
            Conflict: One of them is no longer open. No answer was stored.
            Forbidden: The caller may not answer one of them.
            InvalidRequest: Edited arguments do not fit their tool. All stay open.
        """
        return await self._answer(transitions.answer, caller, answers, ConnectionResources(None, toolsets, environment))

    async def answer_open(self, caller: Caller, answers: Mapping[str, Answer]) -> RunSegment:
        """Like `answer`, but interrupts that have already closed are listed in the segment's `late`, not refused.

        If all have closed, the segment is the one after the run's latest answers.
        """
        return await self._answer(transitions.answer_open, caller, answers, ConnectionResources())

    async def decide(self, caller: Caller, answers: Mapping[str, Answer]) -> None:
        """Like `answer`, but also for an approver whose role shows them the interrupts and not the run."""
        answers = await self._with_checked_edits(caller, answers)
        self._check_accepting()
        deciding = self._database.sync(transitions.decide, caller, answers, self.process_id)
        deciding.add_done_callback(lambda _: self._dispatcher.wake())
        await asyncio.shield(deciding)

    async def cancel(self, caller: Caller, run_id: str) -> Run:
        """Cancel a run. A running run ends a moment later, and a run that has ended is unchanged."""
        run = await self.get(caller, run_id)
        return await self._change(run, transitions.cancel) or run

    async def release(self, run: Run) -> None:
        """Report that a run's caller has left. The run is cancelled, unless it is detached or waiting."""
        try:
            await self._change(run, transitions.cancel, only_bound=True)
        except Unavailable:
            self._dispatcher.release_later(run)

    async def abandon(self, run: Run, failure: Failure) -> None:
        """Fail a run if it is waiting, because the program that needs the answer has gone."""
        await self._change(run, transitions.abandon, failure=failure)

    async def get(self, caller: Caller, run_id: str) -> Run:
        run = await self._database.read(runs.get, caller, run_id)
        await audit.record_reads(self._database, caller, run.session_id)
        return run

    async def current(self, caller: Caller, session_id: str) -> Run | None:
        """The run to show a caller who returns to a session.

        That is the first unfinished run, preferring those that wait for no one else. Otherwise it is a run whose
        outcome came while the caller was away, or the latest.
        """
        if unfinished := await self.unfinished(caller, session_id):
            return min(unfinished, key=lambda run: run.waits_for_others(caller))
        for run_id in (await self._database.read(sessions.get, caller, session_id)).unseen_runs:
            with contextlib.suppress(NotFound):  # the session was cleared
                return await self.get(caller, run_id)
        return next(iter((await self.recent(caller, session_id=session_id, limit=1)).items), None)

    async def unfinished(self, caller: Caller, session: str | None = None) -> list[Run]:
        """The runs that have not ended, in order: those of one session, or of all the caller's sessions."""
        if session is None:
            return await self._database.read(runs.unfinished_for, caller)
        found = await self._database.read(sessions.get, caller, session)
        unfinished = await self._database.read(runs.unfinished_in_session, found.id)
        return [await self.get(caller, run.id) for run in unfinished]

    async def recent(
        self,
        caller: Caller,
        *,
        session_id: str | None = None,
        node: str | None = None,
        origin: str | None = None,
        status: RunStatus | None = None,
        changed_since: datetime | None = None,
        phrase: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        after: str | None = None,
        limit: int = 50,
    ) -> Page[Run]:
        """Runs, newest first. For `changed_since`, a run changes when it is stored, starts, waits or ends.

        `phrase` is looked for in the input and the answer, and a short page of that search need not be the last.
        `since` and `until` bound the time at which a run was stored.
        """
        search = {"phrase": phrase, "since": since, "until": until}
        equal = {"session_id": session_id, "node": node, "origin": origin, "status": status}
        page = await self._database.read(
            runs.recent, caller, after=after, limit=limit, changed_since=changed_since, **search, **equal
        )
        await audit.record_listing(self._database, caller, (run.session_id for run in page.items))
        return page

    async def count(self, caller: Caller, **filters: Any) -> int:
        """How many runs `recent` finds for these filters, over all pages. It takes no `phrase`."""
        return await self._database.read(runs.count, caller, **filters)

    async def outputs(self, caller: Caller, ids: Sequence[str]) -> dict[str, resent.RunOutput]:
        """The runs that produced these ids of messages and calls. Unknown ids are left out."""
        outputs = await self._database.read(resent.outputs_by_id, caller, ids)
        await audit.record_reads(self._database, caller, *(output.run.session_id for output in outputs.values()))
        return outputs

    async def segment(self, caller: Caller, start: SegmentStart) -> RunSegment:
        segment = await self._database.read(segments.load, caller, start)
        await audit.record_reads(self._database, caller, segment.run.session_id)
        return segment

    async def segment_after(self, caller: Caller, interrupt: Interrupt) -> RunSegment:
        """The segment that follows an interrupt's wait, without answering anything."""
        return await self._database.read(segments.load_after, caller, interrupt)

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

    async def interrupt(self, caller: Caller, interrupt_id: str) -> Interrupt:
        return await self._database.read(interrupts.get, caller, interrupt_id)

    async def interrupts_of(self, caller: Caller, run_id: str) -> list[Interrupt]:
        """All of a run's interrupts, open or closed, oldest first."""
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
        """The interrupts that runs are waiting for, oldest first."""
        return await self._database.read(
            interrupts.list_open, caller, kind=kind, session_id=session_id, after=after, limit=limit
        )

    @contextlib.asynccontextmanager
    async def _registered(self) -> AsyncGenerator[None]:
        """Send this process's heartbeats, and receive the store's changes, while the context is open."""
        beat = partial(processes.record_heartbeat, process_id=self.process_id)
        await self._database.write(beat)
        self._database.repeat(beat, HEARTBEAT_INTERVAL)
        self._database.on_change, self._database.on_topics = self._dispatcher.wake, self._dispatcher.on_topics_changed
        self._database.on_run_end = self._host().observer.metrics.count_ending
        try:
            yield
        finally:
            self._database.repeat(None)
            with contextlib.suppress(Unavailable):
                await self._database.write(processes.unregister, self.process_id)

    def _check_accepting(self) -> None:
        if not self._running:
            raise Unavailable(NOT_RUNNING)
        if self._dispatcher.draining:
            raise Unavailable("The server is shutting down. Try again in a moment.")

    def _on_stored(self, resources: ConnectionResources | None, storing: asyncio.Future[RunClaim | Run]) -> None:
        self._dispatcher.submitting -= 1
        if storing.exception():
            return
        stored = storing.result()
        if resources:
            self._dispatcher.resources[_run_of(stored).id] = resources
        if isinstance(stored, RunClaim):
            self._dispatcher.start(stored)
        else:
            self._dispatcher.wake(stored.session_id)
            self.bus.wake(NEW_RUNS)

    def _cancel_abandoned(self, storing: asyncio.Future[RunClaim | Run]) -> None:
        if self._running and not storing.exception():
            self._change(_run_of(storing.result()), transitions.cancel, only_bound=True)

    async def _with_checked_edits(self, caller: Caller, answers: Mapping[str, Answer]) -> Mapping[str, Answer]:
        """Check edited arguments before the answers' transaction, which reports what else is wrong with an answer."""
        checked = dict(answers)
        for interrupt_id, answer in answers.items():
            if answer.approved and answer.arguments is not None:
                asked = await self.interrupt(caller, interrupt_id)
                if asked.is_open and asked.is_for(caller):
                    checked[interrupt_id] = await asyncio.to_thread(approvals.with_checked_arguments, asked, answer)
        return checked

    async def _answer(
        self,
        transition: Callable[[Connection, Caller, Mapping[str, Answer], str], RunSegment],
        caller: Caller,
        answers: Mapping[str, Answer],
        resources: ConnectionResources,
    ) -> RunSegment:
        answers = await self._with_checked_edits(caller, answers)
        self._check_accepting()
        answering = self._database.sync(transition, caller, answers, self.process_id)
        answering.add_done_callback(partial(self._on_answered, resources))
        return await asyncio.shield(answering)

    def _on_answered(self, new: ConnectionResources, answering: asyncio.Future[RunSegment]) -> None:
        if answering.exception():
            return
        run = answering.result().run
        if new.toolsets or new.environment:  # the connection that submitted the run may have closed
            old = self._dispatcher.resources.get(run.id, new)
            merged = ConnectionResources(old.node, new.toolsets or old.toolsets, new.environment or old.environment)
            self._dispatcher.resources[run.id] = merged
        self._dispatcher.wake(run.session_id)
        self.bus.wake(NEW_INTERRUPTS)

    def _change(self, run: Run, transition: Callable[..., Run | None], **options: Any) -> asyncio.Future[Run | None]:
        """Apply a transition to a run and wake its followers, even if the caller is cancelled meanwhile."""

        def on_written(writing: asyncio.Future[Run | None]) -> None:
            if not writing.exception() and (changed := writing.result()):
                self._dispatcher.stop_if_cancelled(changed)
            self._dispatcher.wake(run.session_id)

        writing = self._database.write(transition, run.id, **options)
        writing.add_done_callback(on_written)
        return asyncio.shield(writing)


def _run_of(stored: RunClaim | Run) -> Run:
    return stored.run if isinstance(stored, RunClaim) else stored
