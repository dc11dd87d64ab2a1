"""A run as server-sent events."""

from __future__ import annotations

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from agentpool.errors import Unavailable
from agentpool.events import Event
from agentpool.runs import Runner
from agentpool.store import Cursor, Run
from agentpool_server.mixins import RunFollower
from agentpool_server.web import ClientLeft, while_connected

HEADERS = {"cache-control": "no-store", "x-accel-buffering": "no"}


def encode(data: Any) -> bytes:
    """JSON on one line, also for readers that split lines wherever Unicode does."""
    encoded = to_json(data)
    if encoded.isascii():
        return encoded
    for separator in "\x85\u2028\u2029":
        encoded = encoded.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return encoded


def frame(data: Any, *, event: str | None = None, id: str | None = None) -> bytes:
    head = (f"id: {id}\n" if id else "") + (f"event: {event}\n" if event else "")
    return b"%sdata: %s\n\n" % (head.encode(), encode(data))


class Converter(ABC):
    """Turns one run's events into a protocol's frames. It does no I/O."""

    keep_alive_after: float = 15
    joins_deltas = False
    """As for `ProtocolEventConsumerMixin`."""

    def start(self) -> bytes:
        """What is sent before any event."""
        return b""

    @abstractmethod
    def convert(self, event: Event, cursor: Cursor) -> bytes: ...

    @abstractmethod
    def cut(self, reason: str) -> bytes:
        """The error that ends a stream whose run has not ended, because this server cannot go on."""

    def flush(self) -> bytes:
        """The frames that `convert` has not returned. Called before each write."""
        return b""

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"


class EventStream(Response):
    """Streams a run, with one write for all the events that are waiting. The options are `RunFollower`'s."""

    media_type = "text/event-stream"

    def __init__(
        self,
        runner: Runner,
        run: Run,
        converter: Converter,
        *,
        after: Cursor | None = None,
        through_waits: bool = False,
        owns: bool = True,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.status_code = 200
        self.init_headers({**HEADERS, **(headers or {})})
        self._writer = _Writer(runner, run, converter, after=after, through_waits=through_waits, owns=owns)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        try:
            await while_connected(receive, self._writer.write_to(send))
        except ClientLeft:
            return


class _Writer(RunFollower):
    def __init__(self, runner: Runner, run: Run, converter: Converter, **options: Any) -> None:
        super().__init__(runner, run, self._convert, **options)
        self.joins_deltas = converter.joins_deltas
        self._converter = converter
        self._frames = [converter.start()]
        self._written_at = 0.0

    async def write_to(self, send: Send) -> None:
        self._send = send
        pinger = asyncio.create_task(self._keep_alive())
        try:
            await self.follow()
        except Unavailable as error:
            self._frames.append(self._converter.cut(str(error)))
        finally:
            pinger.cancel()
        await send({"type": "http.response.body", "body": self._take()})

    def _convert(self, event: Event, cursor: Cursor) -> None:
        self._frames.append(self._converter.convert(event, cursor))

    async def _before_consumer_loop(self, session_id: str) -> None:
        await self._write()

    async def _after_event_batch(self, session_id: str) -> None:
        await self._write()

    def _take(self) -> bytes:
        frames, self._frames = self._frames, []
        return b"".join(frames) + self._converter.flush()

    async def _write(self) -> None:
        if body := self._take():
            self._written_at = time.monotonic()
            await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def _keep_alive(self) -> None:
        clock, interval = time.monotonic, self._converter.keep_alive_after
        self._written_at = clock()
        while True:
            await asyncio.sleep(self._written_at + interval - clock())
            if clock() >= self._written_at + interval:
                self._frames.append(self._converter.keep_alive())
                await self._write()
