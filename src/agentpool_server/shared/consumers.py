"""The only way in which events reach a client."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import replace

import anyio

from agentpool.errors import Unavailable
from agentpool.events import Ending, Event, ReasoningDelta, RunWaiting, SpawnSessionStart, TextDelta
from agentpool.records import Cursor, EventRecord, Run
from agentpool.service import Runner

_DELTAS = (TextDelta, ReasoningDelta)


class ConsumerShutdown(Exception):
    """Raised by a hook to end its consumer."""


def join_deltas(batch: list[EventRecord]) -> list[EventRecord]:
    """Make one delta of those that continue a message, even among other sessions' deltas. It has the first's place."""
    if len(batch) == 1:
        return batch
    joined: list[tuple[EventRecord, list[str]]] = []
    writing: dict[str, tuple[tuple[str, str], list[str]]] = {}
    for record in batch:
        event = record.event
        pieces: list[str] = []
        if not isinstance(event, _DELTAS):
            writing.clear()
        elif (going := writing.get(event.session_id)) and going[0] == (event.type, event.message_id):
            going[1].append(event.text)
            continue
        else:
            pieces.append(event.text)
            writing[event.session_id] = (event.type, event.message_id), pieces
        joined.append((record, pieces))
    return [r._replace(event=replace(r.event, text="".join(text))) if len(text) > 1 else r for r, text in joined]


class ProtocolEventConsumerMixin:
    """Feeds a session's events to hooks, in order. A hook that is slow holds up no one else and misses nothing.

    An instance stands for one client. Several may follow one session, each with its own consumer. The hooks get
    the id of the session that was asked for; an event of a member or subagent has another `session_id` of its own.
    """

    joins_deltas = False
    """Deltas that are waiting together arrive as one. Not for a client that resumes from a delta's cursor."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._consumers: dict[str, asyncio.Task[None]] = {}
        self._consumer_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def start_event_consumer(
        self, session_id: str, *, run: Run | None = None, after: Cursor | None = None
    ) -> asyncio.Task[None]:
        """Follow a session, unless it is being followed already, and return the task that does.

        With `run`, follow only that run, from its start or `after` a cursor. Otherwise follow the session's
        unfinished runs from their start, and every later one.
        """
        async with self._consumer_locks[session_id]:
            if (consumer := self._consumers.get(session_id)) and not consumer.done():
                return consumer
            batches = self.runner.follow(run, after) if run else self.runner.bus.follow_session(session_id)
            try:
                if run is None:
                    await anext(batches)  # from here on nothing is missed
                await self._before_consumer_loop(session_id)
            except BaseException:
                await batches.aclose()
                raise
            consumer = self._consumers[session_id] = asyncio.create_task(self._consume(session_id, batches))
            return consumer

    async def stop_event_consumer(self, session_id: str) -> None:
        """End a session's consumer, if it has one. Raises whatever made the consumer fail."""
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
        """A child begins. Its events come next, through this same consumer, so none can be missed or come late."""
        await self._handle_event(session_id, event, cursor)

    async def _after_event_batch(self, session_id: str) -> None:
        """All that was waiting has been handled: the moment to write it out."""

    async def _after_consumer_loop(self, session_id: str) -> None:
        """Called however the loop ends, and only if it started."""

    async def _consume(self, session_id: str, batches: AsyncGenerator[list[EventRecord]]) -> None:
        try:
            with suppress(ConsumerShutdown):
                async with aclosing(batches):
                    async for batch in batches:
                        for run_id, position, event in join_deltas(batch) if self.joins_deltas else batch:
                            if isinstance(event, SpawnSessionStart):
                                await self._on_spawn_session_start(session_id, event, Cursor(run_id, position))
                            else:
                                await self._handle_event(session_id, event, Cursor(run_id, position))
                        await self._after_event_batch(session_id)
        finally:
            await self._after_consumer_loop(session_id)


class RunFollower(ProtocolEventConsumerMixin):
    """Follows one run for one request, until the run ends or, unless `through_waits`, waits.

    If the follower `owns` the run and is cancelled before that, the runner is told that the caller has left.
    """

    def __init__(
        self,
        runner: Runner,
        run: Run,
        on_event: Callable[[Event, Cursor], Awaitable[None] | None] | None = None,
        *,
        after: Cursor | None = None,
        through_waits: bool = False,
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
        """Return the event on which the run stopped.

        Raises:
            Unavailable: This process is shutting down, and the run has not stopped.
        """
        try:
            await (await self.start_event_consumer(self.run.session_id, run=self.run, after=self._after))
            if last := self._last or self.run.ending:  # the cursor may be that of the ending itself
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
        # A wait before the run's own position was answered before this follower came.
        stops = not self._through_waits and cursor.position >= self.run.position
        if isinstance(event, Ending) or (isinstance(event, RunWaiting) and stops):
            self._last = event
            raise ConsumerShutdown
