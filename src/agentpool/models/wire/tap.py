"""The short way from a provider's stream to whoever listens to a model.

An event costs hundreds of microseconds on its way through the SDK and pydantic-ai. So deltas that wait together
go that way as one. And once a delta has come out at the far end just as it went in, those that continue it go straight
to the listener; the SDK gets them later, as one, and their echo is dropped. A response's first output therefore always
takes the long way, so retries and fallbacks decide as they would without a tap, and pydantic-ai alone says what is
text and what is reasoning.
"""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import httpx2
from pydantic_ai import messages as ai
from pydantic_ai.capabilities import AbstractCapability

from agentpool.models.wire.deltas import Delta, EventSplitter, read_delta

Kind = Literal["text", "reasoning", "arguments"]
Listener = Callable[[str], None]

MAX_OWED = 1024
# What pydantic-ai may hold back or remove: a piece of a tag such as <think>, or a joiner that it put in a special token.
_DELICATE = re.compile("[<>\u200b-\u200d\u2060\ufeff]")

current_tap: ContextVar[Tap | None] = ContextVar("current_tap", default=None)


class Tap:
    """Gives its listeners each piece of a model's response once and in order, whichever way it comes."""

    def __init__(self, on_text: Listener | None, on_reasoning: Listener | None) -> None:
        self.reported: list[tuple[Kind, str]] | None = None
        """Collects what pydantic-ai reports, while a stream wants to know."""
        self._listeners: dict[Kind, Listener | None] = {"text": on_text, "reasoning": on_reasoning, "arguments": None}
        self._ahead = 0
        """How many characters the listeners have had that pydantic-ai has yet to report."""

    @contextmanager
    def opened(self, capability: AbstractCapability[Any], *, asking: bool) -> Generator[None]:
        """Surrounds a step of a run. Only one that is `asking` the model is tapped, if no `capability` watches it."""
        watched = capability.has_wrap_run_event_stream or capability.has_on_event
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

    def __init__(self, response: httpx2.Response, tap: Tap) -> None:
        self._response = response
        self._tap = tap
        self._latest: Delta | None = None
        self._owed: list[str] = []
        """Texts in the envelope of `_latest` that the SDK has not had."""
        self._kind: Kind | None = None
        """Set while deltas in that envelope go straight to the listener."""

    async def __aiter__(self) -> AsyncGenerator[bytes]:
        splitter = EventSplitter()
        try:
            async for piece in self._pieces():
                if events := self._sort(splitter.feed(piece)):
                    yield b"\n\n".join(events) + b"\n\n"
                if self._owed and (self._kind is None or len(self._owed) > MAX_OWED):
                    text, reported = "".join(self._owed), list[tuple[Kind, str]]()
                    self._tap.reported = reported
                    # The SDK asks for more only when this has gone all the way.
                    yield b"".join(self._settle()) + b"\n\n"
                    self._tap.reported = None
                    self._kind = reported[0][0] if [said for _, said in reported] == [text] else None
        except httpx2.RequestError:
            for event in self._settle():
                yield event + b"\n\n"
            raise
        if rest := b"\n\n".join([*self._settle(), splitter.rest]):
            yield rest

    async def aclose(self) -> None:
        await self._response.aclose()

    def _pieces(self) -> AsyncIterator[bytes]:
        if "content-encoding" in self._response.headers:
            return self._response.aiter_bytes()
        assert isinstance(self._response.stream, httpx2.AsyncByteStream)
        return aiter(self._response.stream)

    def _sort(self, events: list[bytes]) -> list[bytes]:
        """Hand the listener what it can have now, and return what the SDK must have now."""
        due: list[bytes] = []
        tapped: list[str] = []
        kind = self._kind
        for event in events:
            delta = read_delta(event)
            if delta and _DELICATE.search(delta.text):
                delta = None
            if not (delta and self._latest and delta.envelope == self._latest.envelope):
                due += self._settle()
                self._latest = self._kind = None
                if delta is None or delta.text.isspace():  # some models' leading white space is dropped
                    due.append(event)
                    continue
            self._latest = delta
            self._owed.append(delta.text)
            if self._kind:
                tapped.append(delta.text)
        if kind and tapped:
            self._tap.foretell(kind, "".join(tapped))
        return due

    def _settle(self) -> Iterator[bytes]:
        if self._latest and self._owed:
            text, self._owed = "".join(self._owed), []
            yield self._latest.saying(text)
