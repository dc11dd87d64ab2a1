"""Event consumers. Every protocol receives a run's events through `ProtocolEventConsumerMixin`."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import replace

import anyio

from agentpool.errors import Failure, Unavailable
from agentpool.events import Ending, Event, ReasoningDelta, RunWaiting, SpawnSessionStart, TextDelta
from agentpool.records import Cursor, EventRecord, Run
from agentpool.requests import Caller
from agentpool.service import Runner
from agentpool_server.shared.text_approvals import are_for_others

CANCELLED = Failure("cancelled", "The run was cancelled.")
"""How a cancellation is reported by protocols that can only report errors."""

_DELTAS = (TextDelta, ReasoningDelta)


class ConsumerShutdown(Exception):
    """Raised by a hook to stop its consumer."""


class ProtocolEventConsumerMixin:
    """Passes a session's events to hooks, in order. A slow hook loses no events and delays no other consumer.

    An instance serves one client, and several instances may follow the same session. The hooks receive the id of the
    followed session; an event from a member or subagent carries that child's id in `event.session_id`.
    """

    joins_deltas = False
    """Whether to merge the deltas in each batch. Leave it off for clients that resume from a delta's cursor."""
    inlines_files_up_to: float = 0
    """How many bytes of its files' data an event gets. A file that does not fit stays without its data."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._consumers: dict[str, asyncio.Task[None]] = {}
        self._consumer_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def start_event_consumer(
        self, session_id: str, *, run: Run | None = None, after: Cursor | None = None
    ) -> asyncio.Task[None]:
        """Start a consumer for a session, unless one is running, and return its task.

        With `run`, follow only that run, from its start or `after` a cursor. Otherwise follow the session's unfinished
        runs from their start, and all later runs.
        """
        async with self._consumer_locks[session_id]:
            if (consumer := self._consumers.get(session_id)) and not consumer.done():
                return consumer
            batches = self.runner.follow(run, after) if run else self.runner.bus.follow_session(session_id)
            try:
                if run is None:
                    await anext(batches)  # subscribes, so no later event is missed
                await self._before_consumer_loop(session_id)
            except BaseException:
                await batches.aclose()
                raise
            consumer = self._consumers[session_id] = asyncio.create_task(self._consume(session_id, batches))
            return consumer

    async def stop_event_consumer(self, session_id: str) -> None:
        """Stop a session's consumer, if it has one. Re-raises the consumer's exception."""
        async with self._consumer_locks[session_id]:
            if consumer := self._consumers.pop(session_id, None):
                consumer.cancel()
                await asyncio.wait([consumer])
                if not consumer.cancelled():
                    consumer.result()

    async def _before_consumer_loop(self, session_id: str) -> None:
        pass

    async def _handle_event(self, session_id: str, event: Event, cursor: Cursor) -> None:
        pass

    async def _on_spawn_session_start(self, session_id: str, event: SpawnSessionStart, cursor: Cursor) -> None:
        """Called when a child session starts. The child's events follow through this same consumer, in order."""
        await self._handle_event(session_id, event, cursor)

    async def _after_event_batch(self, session_id: str) -> None:
        """Called after each batch of events. This is the place to flush output."""

    async def _after_consumer_loop(self, session_id: str) -> None:
        """Called when a loop that started has ended, for any reason."""

    async def _consume(self, session_id: str, batches: AsyncGenerator[list[EventRecord]]) -> None:
        try:
            with suppress(ConsumerShutdown):
                async with aclosing(batches):
                    async for batch in batches:
                        for run_id, position, event in join_deltas(batch) if self.joins_deltas else batch:
                            if self.inlines_files_up_to and not isinstance(event, _DELTAS):
                                event = await self.runner.files.event_with_data(run_id, event, self.inlines_files_up_to)
                            if isinstance(event, SpawnSessionStart):
                                await self._on_spawn_session_start(session_id, event, Cursor(run_id, position))
                            else:
                                await self._handle_event(session_id, event, Cursor(run_id, position))
                        await self._after_event_batch(session_id)
        finally:
            await self._after_consumer_loop(session_id)


class RunFollower(ProtocolEventConsumerMixin):
    """Follows one run until it ends or, unless `through_waits` is set, until it waits for an answer.

    `through_waits` may be a caller. The follower then stops only at a wait in which that caller has nothing to answer.

    If the follower `owns` the run and is cancelled earlier, it releases the run, as its caller has disconnected.
    """

    def __init__(
        self,
        runner: Runner,
        run: Run,
        on_event: Callable[[Event, Cursor], Awaitable[None] | None] | None = None,
        *,
        after: Cursor | None = None,
        through_waits: bool | Caller = False,
        owns: bool = True,
    ) -> None:
        super().__init__(runner)
        self.run = run
        self._on_event = on_event
        self._after = after
        self._through_waits = through_waits
        self._owns = owns
        self._last: Ending | RunWaiting | None = None

    async def follow(self) -> Ending | RunWaiting:
        """Return the event at which the run ended or paused.

        Raises:
            Unavailable: This process is shutting down while the run is still active.
        """
        try:
            await (await self.start_event_consumer(self.run.session_id, run=self.run, after=self._after))
            if last := self._last or self.run.ending:  # `after` may already point at the ending
                return last
            raise Unavailable("The run's events stopped before its ending.")
        finally:
            if self._owns and self._last is None:
                with anyio.CancelScope(shield=True):
                    await self.runner.release(self.run)

    async def _handle_event(self, session_id: str, event: Event, cursor: Cursor) -> None:
        if self._on_event and (handling := self._on_event(event, cursor)):
            await handling
        if isinstance(event, _DELTAS):
            return
        if isinstance(event, Ending) or (isinstance(event, RunWaiting) and self._stops_at(event, cursor)):
            self._last = event
            raise ConsumerShutdown

    def _stops_at(self, wait: RunWaiting, cursor: Cursor) -> bool:
        if is_past_wait(self.run, cursor):
            return False
        through = self._through_waits
        return are_for_others(wait.interrupts, through) if isinstance(through, Caller) else not through


class OutputTurn:
    """One run's turn to write to a client, which is shown one run of a session at a time. The runs share `lock`.

    A run that waits gives up its turn, so that later runs are shown. It takes another turn when it resumes.
    """

    def __init__(self, lock: asyncio.Lock) -> None:
        self.has_yielded = asyncio.Future[None]()
        """Done once the run has first given up its turn. The next run's follower starts then."""
        self.is_held = False
        self.lock = lock

    async def take(self) -> None:
        if not self.is_held:
            self.is_held = await self.lock.acquire()

    def give_up(self) -> None:
        if self.is_held:
            self.is_held = False
            self.lock.release()
        if not self.has_yielded.done():
            self.has_yielded.set_result(None)


def is_past_wait(run: Run, wait_at: Cursor) -> bool:
    """Whether the wait at this cursor had been answered when `run` was read. A log from its start has such waits."""
    return wait_at.position < run.position


def join_deltas(batch: list[EventRecord]) -> list[EventRecord]:
    """Merge consecutive deltas of a message into the first of them. Other sessions' deltas may lie in between."""
    if len(batch) == 1:
        return batch
    joined: list[tuple[EventRecord, list[str]]] = []
    open_messages: dict[str, tuple[tuple[str, str], list[str]]] = {}
    for record in batch:
        event = record.event
        pieces: list[str] = []
        if not isinstance(event, _DELTAS):
            open_messages.clear()
        elif (current := open_messages.get(event.session_id)) and current[0] == (event.type, event.message_id):
            current[1].append(event.text)
            continue
        else:
            pieces.append(event.text)
            open_messages[event.session_id] = (event.type, event.message_id), pieces
        joined.append((record, pieces))
    return [r._replace(event=replace(r.event, text="".join(text))) if len(text) > 1 else r for r, text in joined]
