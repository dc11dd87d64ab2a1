"""Streams a task to a client.

Nearly all of a stream is text, and the SDK is slow to render an update. So it renders one text update as a template,
and later text is put into that template directly.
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
from agentpool_server.protocols.a2a.converter import TaskConverter, TaskUpdate
from agentpool_server.shared.consumers import RunFollower
from agentpool_server.shared.streams import StreamedResponse, encode_json

KEEP_ALIVE_INTERVAL = 2
"""In seconds. The Python SDK's client gives up after 5 seconds of silence."""
CATCH_UP_TIMEOUT = 1
"""Seconds that the first snapshot waits for the run's log. What it then lacks follows as updates."""

_PLACEHOLDER = secrets.token_hex(16)
"""An update with this text is not sent, and becomes the template."""
_ENCODED_PLACEHOLDER = encode_json(_PLACEHOLDER)


class A2aFrameWriter(StreamedResponse):
    """Sends the SDK's event stream, with keep-alives, and lets text updates bypass the SDK."""

    keep_alive_after = KEEP_ALIVE_INTERVAL

    def __init__(self) -> None:
        super().__init__()
        self.template: list[bytes] | None = None
        """The parts of a text update's frame before and after the text."""

    def wrap(self, response: EventSourceResponse) -> A2aFrameWriter:
        """Take the place of the SDK's response."""
        self.status_code, self.raw_headers = response.status_code, response.raw_headers
        self._events = cast("AsyncGenerator[Any]", response.body_iterator)  # pyright: ignore[reportUnknownMemberType]
        return self

    async def write_text(self, text: str) -> None:
        assert self.template
        await self.write(encode_json(text).join(self.template))

    async def produce(self) -> bytes:
        async with aclosing(self._events):
            await self.write()
            async for event in self._events:
                if _ENCODED_PLACEHOLDER in (frame := ensure_bytes(event, "\r\n")):
                    self.template = frame.split(_ENCODED_PLACEHOLDER)
                else:
                    await self.write(frame)
        return b""

    def keep_alive(self) -> bytes:
        return b": keep-alive\r\n\r\n"


class TaskStream(RunFollower):
    """Follows a run as a task, from the start of its log or `after` a cursor."""

    def __init__(
        self, runner: Runner, run: Run, *, structured: bool, after: Cursor | None = None, through_waits: bool = False
    ) -> None:
        super().__init__(runner, run, self._convert, after=after, through_waits=through_waits, owns=False)
        self._converter = TaskConverter(run, structured=structured)
        self._position = 0
        self._changed = asyncio.Event()

    async def events(self, frames: A2aFrameWriter, *, catch_up: bool) -> AsyncGenerator[Task | TaskUpdate]:
        """Yield the task, then its updates until the follower stops. With `catch_up`, the task has its text so far."""
        following = asyncio.create_task(self.follow())
        following.add_done_callback(self._on_stopped)
        try:
            if catch_up and self.run.started_at:
                with suppress(TimeoutError):
                    async with asyncio.timeout(CATCH_UP_TIMEOUT):
                        await self._changed.wait()
            has_stopped = self._last is not None
            yield self._converter.snapshot()
            if has_stopped:  # clients expect a stream to end with a status update
                yield self._converter.status_update()
            while not following.done():
                await self._changed.wait()
                self._changed.clear()
                if text := self._converter.take_text():
                    if frames.template is None:
                        yield self._converter.artifact_update(Part(text=_PLACEHOLDER), append=True)
                    await frames.write_text(text)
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
            self._changed.set()

    def _on_stopped(self, following: asyncio.Task[Ending | RunWaiting]) -> None:
        if not following.cancelled():
            following.exception()  # marks it as retrieved, in case the client has left
        self._changed.set()
