"""Streams that outlast a run: all that happens in a session, and what is waiting for an answer."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import aclosing

from starlette.responses import Response

from agentpool.errors import Unavailable
from agentpool.events import Event
from agentpool.runs import Runner
from agentpool.store import Cursor
from agentpool_server.mixins import ProtocolEventConsumerMixin
from agentpool_server.rest_api.operations import RestCall
from agentpool_server.rest_api.public import public
from agentpool_server.rest_api.runs import EventFrames
from agentpool_server.rest_api.views import InterruptsOpen
from agentpool_server.sse import frame
from agentpool_server.streams import COMMENT, StreamedResponse, Write

MOST_LISTED = 200


async def stream_session(call: RestCall, name: str) -> Response:
    """Stream a session's unfinished runs from their start, and all later ones, whichever client starts them.

    Once the response has begun, nothing is missed. It never ends. If it breaks, connect and read the messages again.
    """
    session = await call.pool.sessions.get(call.caller, name)

    async def follow(write: Write) -> None:
        await (await _SessionFollower(call.pool.runner, write).start_event_consumer(session.id))

    return _Feed(follow)


async def stream_interrupts(call: RestCall) -> Response:
    """Stream the list of open interrupts: now, and whenever it changes."""

    async def follow(write: Write) -> None:
        async with aclosing(call.pool.runner.bus.waits(call.caller, MOST_LISTED)) as pages:
            async for page in pages:
                listed = InterruptsOpen(page.items, page.next)
                await write(frame(public(listed), event=listed.type))

    return _Feed(follow)


class _SessionFollower(ProtocolEventConsumerMixin):
    joins_deltas = True

    def __init__(self, runner: Runner, write: Write) -> None:
        super().__init__(runner)
        self._write = write
        self._converter = EventFrames()
        self._frames: list[bytes] = []

    async def _before_consumer_loop(self, session_id: str) -> None:
        await self._write(COMMENT)

    async def _handle_event(self, session_id: str, event: Event, cursor: Cursor) -> None:
        self._frames.append(self._converter.convert(event, cursor))

    async def _after_event_batch(self, session_id: str) -> None:
        frames, self._frames = self._frames, []
        await self._write(b"".join(frames))


class _Feed(StreamedResponse):
    """A client that has its headers is already being followed."""

    def __init__(self, follow: Callable[[Write], Awaitable[None]]) -> None:
        super().__init__()
        self._follow = follow

    async def produce(self) -> bytes:
        try:
            await self._follow(self.write)
        except Unavailable as error:
            if not self.begun:
                raise
            return EventFrames().cut(str(error))
        return b""
