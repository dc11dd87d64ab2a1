"""Streams that outlast a run: all that happens in a session, and what is waiting for an answer."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import aclosing
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from agentpool.errors import Unavailable
from agentpool.events import Event
from agentpool.runs import Runner
from agentpool.store import Cursor
from agentpool_server.mixins import ProtocolEventConsumerMixin
from agentpool_server.rest_api.operations import Call
from agentpool_server.rest_api.public import public
from agentpool_server.rest_api.runs import EventFrames
from agentpool_server.rest_api.views import InterruptsOpen
from agentpool_server.sse import HEADERS, frame
from agentpool_server.web import ClientLeft, while_connected

MOST_LISTED = 200

Write = Callable[[bytes], Awaitable[None]]


async def stream_session(call: Call, name: str) -> Response:
    """Stream a session's unfinished runs from their start, and all later ones, whichever client starts them.

    Once the response has begun, nothing is missed. It never ends. If it breaks, connect and read the messages again.
    """
    session = await call.pool.sessions.get(call.caller, name)

    async def follow(write: Write) -> None:
        await (await _SessionFollower(call.pool.runner, write).start_event_consumer(session.id))

    return _Feed(follow)


async def stream_interrupts(call: Call) -> Response:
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
        await self._write(self._converter.keep_alive())

    async def _handle_event(self, session_id: str, event: Event, cursor: Cursor) -> None:
        self._frames.append(self._converter.convert(event, cursor))

    async def _after_event_batch(self, session_id: str) -> None:
        frames, self._frames = self._frames, []
        await self._write(b"".join(frames))


class _Feed(Response):
    """Its headers go out with the first write, so a client that has them is already being followed."""

    media_type = "text/event-stream"

    def __init__(self, follow: Callable[[Write], Coroutine[Any, Any, None]]) -> None:
        self.status_code = 200
        self.init_headers(HEADERS)
        self._follow = follow
        self._begun = False
        self._converter = EventFrames()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        pinger = asyncio.create_task(self._keep_alive())
        try:
            await while_connected(receive, self._follow(self._write))
        except Unavailable as error:
            if not self._begun:
                raise
            await send({"type": "http.response.body", "body": self._converter.cut(str(error))})
        except ClientLeft:
            return
        finally:
            pinger.cancel()

    async def _write(self, body: bytes) -> None:
        if not self._begun:
            self._begun = True
            await self._send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(self._converter.keep_alive_after)
            if self._begun:
                await self._write(self._converter.keep_alive())
