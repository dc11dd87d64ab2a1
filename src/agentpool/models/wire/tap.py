"""The short way from a provider's stream to whoever listens to a model.

An event costs hundreds of microseconds on its way through the SDK and pydantic-ai. So deltas that wait together
go that way as one. And once a delta has come out at the far end just as it went in, those that continue it go straight
to the listener; the SDK gets them later, as one, and their echo is dropped. A response's first output therefore always
takes the long way, so retries and fallbacks decide as they would without a tap, and pydantic-ai alone says what is
text and what is reasoning.
"""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal

import httpx2
from pydantic_ai import messages as ai
from pydantic_ai.capabilities import AbstractCapability

from agentpool.models.wire.connection import Sink
from agentpool.models.wire.deltas import DeltaTemplate, EventSplitter, StreamDelta, read_delta
from agentpool.models.wire.transport import ResponseBody
from agentpool.models.wire.whole_replies import as_events

Kind = Literal["text", "reasoning", "arguments"]
Listener = Callable[[str], None]

MAX_OWED = 1024
# What pydantic-ai may hold back or remove: a piece of a tag such as <think>, or a joiner in a special token.
_DELICATE = re.compile("[<>\u200b-\u200d\u2060\ufeff]")

current_tap: ContextVar[StreamTap | None] = ContextVar("current_tap", default=None)


class StreamTap:
    """Gives its listeners each piece of a model's response once and in order, whichever way it comes."""

    def __init__(self, on_text: Listener | None, on_reasoning: Listener | None) -> None:
        self.reported: list[tuple[Kind, str]] | None = None
        """Collects what pydantic-ai reports, while a stream wants to know."""
        self._listeners: dict[Kind, Listener | None] = {"text": on_text, "reasoning": on_reasoning, "arguments": None}
        self._ahead = 0
        """How many characters the listeners have had that pydantic-ai has yet to report."""

    @contextmanager
    def opened(self, capability: AbstractCapability[Any] | None = None, *, asking: bool = True) -> Generator[None]:
        """Surrounds a step of a run. Only one that is `asking` the model is tapped, if no `capability` watches it."""
        watched = capability is not None and (capability.has_wrap_run_event_stream or capability.has_on_event)
        self._ahead = 0
        token = current_tap.set(self if asking and not watched else None)
        try:
            yield
        finally:
            current_tap.reset(token)

    def foretell(self, kind: Kind, text: str) -> None:
        """Take a piece that came the short way."""
        if listener := self._listeners[kind]:
            self._ahead += len(text)
            listener(text)

    def report(self, event: ai.PartStartEvent | ai.PartDeltaEvent) -> None:
        """Take an event that came the long way."""
        match event.part if isinstance(event, ai.PartStartEvent) else event.delta:
            case ai.TextPartDelta(content_delta=text) | ai.TextPart(content=text):
                kind = "text"
            case ai.ThinkingPartDelta(content_delta=str(text)) | ai.ThinkingPart(content=text):
                kind = "reasoning"
            case ai.ToolCallPartDelta(args_delta=str(text)):
                kind = "arguments"
            case _:
                return
        if self.reported is not None:
            self.reported.append((kind, text))
        if listener := self._listeners[kind]:
            news, self._ahead = text[self._ahead :], max(self._ahead - len(text), 0)
            if news:
                listener(news)


class TappedStream(httpx2.AsyncByteStream):
    """The body of an event stream, as the SDK gets it."""

    def __init__(self, response: httpx2.Response, tap: StreamTap) -> None:
        self._response = response
        self._tap = tap
        self._splitter = EventSplitter()
        self._due: list[bytes] = []
        """Events that the SDK must have now."""
        self._latest: StreamDelta | None = None
        self._mould: DeltaTemplate | None = None
        self._owed: list[str] = []
        """Texts in the envelope of `_latest` that the SDK has not had."""
        self._kind: Kind | None = None
        """Set while deltas in that envelope go straight to the listener."""

    async def __aiter__(self) -> AsyncGenerator[bytes]:
        body = self._response.stream
        if isinstance(body, ResponseBody) and "content-encoding" not in self._response.headers:
            pour = body.pour
        else:
            pour = partial(_pour, self._response.aiter_bytes())
        try:
            while await pour(self._sort):
                if self._due:
                    yield self._take_due()
                if self._must_settle:
                    text, reported = self._settle(), list[tuple[Kind, str]]()
                    self._tap.reported = reported
                    yield self._take_due()  # the SDK asks for more only when this has gone all the way
                    self._tap.reported = None
                    if self._latest and self._latest.key == "arguments":  # held back until the call is whole
                        self._kind = "arguments"
                    else:
                        self._kind = reported[0][0] if [said for _, said in reported] == [text] else None
        except httpx2.RequestError:
            if self._settle():
                yield self._take_due()
            raise
        self._settle()
        if rest := self._take_due() + as_events(bytes(self._splitter.rest)):
            yield rest

    async def aclose(self) -> None:
        await self._response.aclose()

    @property
    def _must_settle(self) -> bool:
        return len(self._owed) > (MAX_OWED if self._kind else 0)

    def _sort(self, piece: bytes) -> bool:
        """Hand the listener what it can have now, and say whether the SDK has something to read."""
        kind = self._kind
        tapped: list[str] = []
        for event in self._splitter.feed(piece):
            text = self._mould and self._mould.text_in(event)
            if not text or _DELICATE.search(text):
                text = self._read(event)
            if text:
                self._owed.append(text)
                if self._kind:
                    tapped.append(text)
        if kind and tapped:
            self._tap.foretell(kind, "".join(tapped))
        return bool(self._due) or self._must_settle

    def _read(self, event: bytes) -> str | None:
        """The text of a delta. Any other event is made due."""
        delta = read_delta(event)
        if delta and _DELICATE.search(delta.text):
            delta = None
        if delta and self._latest and delta.envelope == self._latest.envelope:
            self._mould = self._mould or DeltaTemplate(event, delta)
        else:
            self._settle()
            self._latest = self._mould = self._kind = None
            if delta is None or delta.text.isspace():  # some models' leading white space is dropped
                self._due.append(event)
                return None
        self._latest = delta
        return delta.text

    def _settle(self) -> str:
        """Make what is owed due, as one event, and return its text."""
        text, self._owed = "".join(self._owed), []
        if self._latest and text:
            self._due.append(self._latest.saying(text))
        return text

    def _take_due(self) -> bytes:
        due, self._due = self._due, []
        return b"\n\n".join([*due, b""])


async def _pour(pieces: AsyncIterator[bytes], sink: Sink) -> bool:
    async for piece in pieces:
        if sink(piece):
            return True
    return False
