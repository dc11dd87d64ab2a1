"""A run as server-sent events."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json

from agentpool.errors import Unavailable
from agentpool.events import Event
from agentpool.runs import Runner
from agentpool.store import Cursor, Run
from agentpool_server.mixins import RunFollower
from agentpool_server.streams import StreamedResponse, Write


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


class EventConverter(ABC):
    """Turns one run's events into a protocol's frames. It does no I/O."""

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


class EventStream(StreamedResponse):
    """Streams a run, with one write for all the events that are waiting. The options are `RunFollower`'s."""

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
        super().__init__(headers)
        self._converter = converter
        self._writer = _Writer(runner, run, converter, after=after, through_waits=through_waits, owns=owns)

    async def produce(self) -> bytes:
        return await self._writer.write_to(self.write)

    def cut(self, reason: str) -> bytes:
        return self._converter.cut(reason) + self._converter.flush()


class _Writer(RunFollower):
    def __init__(self, runner: Runner, run: Run, converter: EventConverter, **options: Any) -> None:
        super().__init__(runner, run, self._convert, **options)
        self.joins_deltas = converter.joins_deltas
        self._converter = converter
        self._frames = [converter.start()]

    async def write_to(self, write: Write) -> bytes:
        """Return the last frames unwritten."""
        self._write = write
        try:
            await self.follow()
        except Unavailable as error:
            self._frames.append(self._converter.cut(str(error)))
        return self._take()

    def _convert(self, event: Event, cursor: Cursor) -> None:
        self._frames.append(self._converter.convert(event, cursor))

    async def _before_consumer_loop(self, session_id: str) -> None:
        await self._write(self._take())

    async def _after_event_batch(self, session_id: str) -> None:
        if body := self._take():
            await self._write(body)

    def _take(self) -> bytes:
        frames, self._frames = self._frames, []
        return b"".join(frames) + self._converter.flush()
