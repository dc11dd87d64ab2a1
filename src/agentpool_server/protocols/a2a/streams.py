"""Follows a run for a client that streams its task.

Writes the SDK's event streams. Text, which is nearly all of one, is set into a frame that the SDK rendered once.
"""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any, cast

from a2a.types import Part, Task
from sse_starlette import EventSourceResponse
from sse_starlette.event import ensure_bytes  # pyright: ignore[reportUnknownVariableType]

from agentpool.events import Ending, Event, RunWaiting
from agentpool.records import Cursor, Run
from agentpool.service import Runner
from agentpool_server.protocols.a2a.converter import TaskConverter, Update
from agentpool_server.shared.consumers import RunFollower
from agentpool_server.shared.streams import StreamedResponse, encode

KEEP_ALIVE = 2
"""The Python SDK's client gives up after 5 seconds of silence."""

BLANK = secrets.token_hex(16)
"""An update with this text is not sent. It is kept as the pattern for those that `A2aFrameWriter.append` sends."""

_ENCODED_BLANK = encode(BLANK)


class A2aFrameWriter(StreamedResponse):
    keep_alive_after = KEEP_ALIVE

    def __init__(self) -> None:
        super().__init__()
        self.pattern: list[bytes] | None = None

    def taking_over(self, response: EventSourceResponse) -> A2aFrameWriter:
        self.status_code, self.raw_headers = response.status_code, response.raw_headers
        self._events = cast("AsyncGenerator[Any]", response.body_iterator)  # pyright: ignore[reportUnknownMemberType]
        return self

    async def append(self, text: str) -> None:
        assert self.pattern
        await self.write(encode(text).join(self.pattern))

    async def produce(self) -> bytes:
        async with aclosing(self._events):
            await self.write()
            async for event in self._events:
                if _ENCODED_BLANK in (frame := ensure_bytes(event, "\r\n")):
                    self.pattern = frame.split(_ENCODED_BLANK)
                else:
                    await self.write(frame)
        return b""

    def keep_alive(self) -> bytes:
        return b": keep-alive\r\n\r\n"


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
