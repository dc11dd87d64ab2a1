"""Server-sent events: a streaming response, SSE framing, and the streams of a run and of a run's segment."""

from __future__ import annotations

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from agentpool.errors import Unavailable
from agentpool.events import Event
from agentpool.records import Cursor, Run
from agentpool.requests import Caller
from agentpool.service import PoolService, Runner, RunSegment
from agentpool_server.shared.consumers import RunFollower
from agentpool_server.shared.web import ClientDisconnected, encode_json, while_connected

STREAM_HEADERS = {"cache-control": "no-store", "x-accel-buffering": "no"}
DONE_FRAME = b"data: [DONE]\n\n"
KEEP_ALIVE_COMMENT = b": keep-alive\n\n"

Write = Callable[[bytes], Awaitable[None]]


class StreamedResponse(Response, ABC):
    """An SSE response that sends its headers with the first write, so an earlier error keeps its HTTP status.

    It replaces sse-starlette's response, whose extra tasks and cancel scopes cost up to a third more CPU per request.
    """

    media_type = "text/event-stream"
    keep_alive_after: float = 15
    """Seconds without output after which a keep-alive is sent."""

    def __init__(self, headers: Mapping[str, str] | None = None) -> None:
        self.status_code = 200
        self.init_headers({**STREAM_HEADERS, **(headers or {})})
        self.headers_sent = False
        self._written_at = 0.0

    @abstractmethod
    async def produce(self) -> bytes:
        """Write the body, except for the final chunk, which is returned. Cancelled if the client disconnects."""

    def keep_alive(self) -> bytes:
        return KEEP_ALIVE_COMMENT

    def error_frame(self, reason: str) -> bytes:
        """Return the protocol's error frame, if it has one. It is sent last when the caller loses access."""
        return b""

    async def write(self, body: bytes = b"", *, last: bool = False) -> None:
        if not self.headers_sent:
            self.headers_sent, self._written_at = True, time.monotonic()
            await self._send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        if body or last:
            self._written_at = time.monotonic()
            await self._send({"type": "http.response.body", "body": body, "more_body": not last})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        scope["agentpool.error_frame"] = self.error_frame
        with suppress(ClientDisconnected):
            await while_connected(receive, self._write_all())

    async def _write_all(self) -> None:
        pinger = asyncio.create_task(self._send_keep_alives())
        try:
            rest = await self.produce()
        finally:
            pinger.cancel()
        await self.write(rest, last=True)

    async def _send_keep_alives(self) -> None:
        while True:
            idle = time.monotonic() - self._written_at if self.headers_sent else 0
            if idle >= self.keep_alive_after:
                await self.write(self.keep_alive())
            else:
                await asyncio.sleep(self.keep_alive_after - idle)


def sse_frame(data: Any, *, event: str | None = None, id: str | None = None) -> bytes:
    """Return one SSE event with JSON data."""
    head = (f"id: {id}\n" if id else "") + (f"event: {event}\n" if event else "")
    return b"%sdata: %s\n\n" % (head.encode(), encode_json(data))


class EventConverter(ABC):
    """Converts one run's events to a protocol's SSE frames, without I/O."""

    joins_deltas = False
    """See `ProtocolEventConsumerMixin.joins_deltas`."""
    inlines_files_up_to: float = 0
    """See `ProtocolEventConsumerMixin.inlines_files_up_to`."""

    def start(self) -> bytes:
        """Return the frames that precede the first event."""
        return b""

    @abstractmethod
    def convert(self, event: Event, cursor: Cursor) -> bytes: ...

    @abstractmethod
    def error_frame(self, reason: str) -> bytes:
        """Return the error frames that end a stream when the server cannot follow the run to its end."""

    def flush(self) -> bytes:
        """Return any frames that `convert` has buffered. Called before each write."""
        return b""


class EventStream(StreamedResponse, RunFollower):
    """Streams a run, with one write per batch of events. See `RunFollower` for the options."""

    def __init__(
        self,
        runner: Runner,
        run: Run,
        converter: EventConverter,
        *,
        after: Cursor | None = None,
        through_waits: bool = False,
        owns: bool = True,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        StreamedResponse.__init__(self, headers)
        RunFollower.__init__(self, runner, run, self._convert, after=after, through_waits=through_waits, owns=owns)
        self.joins_deltas = converter.joins_deltas
        self.inlines_files_up_to = converter.inlines_files_up_to
        self._converter = converter
        self._frames = [converter.start()]

    async def produce(self) -> bytes:
        try:
            await self.follow()
        except Unavailable as error:
            self._frames.append(self._converter.error_frame(str(error)))
        return self._take_frames()

    def error_frame(self, reason: str) -> bytes:
        return self._converter.error_frame(reason) + self._converter.flush()

    def _convert(self, event: Event, cursor: Cursor) -> None:
        self._frames.append(self._converter.convert(event, cursor))

    async def _before_consumer_loop(self, session_id: str) -> None:
        await self.write(self._take_frames())

    async def _after_event_batch(self, session_id: str) -> None:
        if body := self._take_frames():
            await self.write(body)

    def _take_frames(self) -> bytes:
        frames, self._frames = self._frames, []
        return b"".join(frames) + self._converter.flush()


def finished_stream(frames: bytes, headers: Mapping[str, str] | None = None) -> Response:
    """An SSE response whose frames are all known already."""
    return Response(frames, headers={**STREAM_HEADERS, **(headers or {})}, media_type=EventStream.media_type)


@dataclass(frozen=True, slots=True)
class SegmentEvents:
    """A segment's events: those in its run's log or, if the log cannot be followed, those rebuilt from the store.

    Rebuilt events give only the run's outcome, unless `replays` is set. See `RunFollower` for `owns`.
    """

    service: PoolService
    caller: Caller
    segment: RunSegment
    owns: bool
    replays: bool = False

    async def stream(self, converter: EventConverter, headers: Mapping[str, str]) -> Response:
        run = self.segment.run
        if after := self.segment.after:
            return EventStream(self.service.runs, run, converter, after=after, owns=self.owns, headers=headers)
        frames = [converter.start(), *(converter.convert(event, run.cursor) for event in await self._rebuilt())]
        return finished_stream(b"".join(frames) + converter.flush(), headers)

    async def follow(self, on_event: Callable[[Event, Cursor], None]) -> None:
        """Raises `Unavailable` if the server stops before the segment ends."""
        run = self.segment.run
        if after := self.segment.after:
            await RunFollower(self.service.runs, run, on_event, after=after, owns=self.owns).follow()
        else:
            for event in await self._rebuilt():
                on_event(event, run.cursor)

    async def _rebuilt(self) -> list[Event]:
        run = self.segment.run
        if not self.replays:
            return self.segment.outcome()
        return self.segment.replay(await self.service.sessions.messages(self.caller, run.session_id, run_id=run.id))
