"""Follows a run for a client that streams its task."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress

from a2a.types import Part, Task

from agentpool.events import Ending, Event, RunWaiting
from agentpool.runs import Runner
from agentpool.store import Cursor, Run
from agentpool_server.a2a_server.converter import TaskConverter, Update
from agentpool_server.a2a_server.frames import BLANK, A2aFrameWriter
from agentpool_server.mixins import RunFollower

CATCH_UP = 1
"""The longest that a snapshot waits for the log. What it lacks then comes as updates."""


class TaskStream(RunFollower):
    """Reads a run's log from its start, or `after` a cursor that the client has already passed."""

    def __init__(
        self, runner: Runner, run: Run, *, structured: bool, after: Cursor | None = None, through_waits: bool = False
    ) -> None:
        super().__init__(runner, run, self._convert, after=after, through_waits=through_waits, owns=False)
        self._converter = TaskConverter(run, structured=structured)
        self._position = 0
        self._news = asyncio.Event()

    async def events(self, frames: A2aFrameWriter, *, catch_up: bool) -> AsyncGenerator[Task | Update]:
        """The task, then its updates until the follower stops. With `catch_up`, the task has its text so far."""
        following = asyncio.create_task(self.follow())
        following.add_done_callback(self._stopped)
        try:
            if catch_up and self.run.started_at:
                with suppress(TimeoutError):
                    async with asyncio.timeout(CATCH_UP):
                        await self._news.wait()
            told_all = self._last is not None
            yield self._converter.snapshot()
            if told_all:  # clients look for a stream's ending in a status update
                yield self._converter.status_update()
            while not following.done():
                await self._news.wait()
                self._news.clear()
                if text := self._converter.take_text():
                    if frames.pattern is None:
                        yield self._converter.chunk_of(Part(text=BLANK), append=True)
                    await frames.append(text)
                for update in self._converter.take():
                    yield update
            for update in self._converter.take():
                yield update
            following.result()
        finally:
            following.cancel()

    def _convert(self, event: Event, cursor: Cursor) -> None:
        self._converter.convert(event, cursor)
        self._position = cursor.position

    async def _after_event_batch(self, session_id: str) -> None:
        if self._position >= self.run.position:
            self._news.set()

    def _stopped(self, following: asyncio.Task[Ending | RunWaiting]) -> None:
        if not following.cancelled():
            following.exception()  # seen, in case the client has left
        self._news.set()
