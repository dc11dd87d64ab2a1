"""Limits on the time and the size of responses, for the models whose transport does not apply them."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, cast

from pydantic_ai import RunContext
from pydantic_ai import messages as ai
from pydantic_ai.exceptions import ModelTimeoutError
from pydantic_ai.models import DEFAULT_HTTP_TIMEOUT, Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.settings import ModelSettings

from agentpool import response_limits
from agentpool.models.lowlevel.wrappers import LightWrapperModel

EVENT_OVERHEAD = 128
"""The bytes that an event counts for besides its content, so that a stream of empty events ends too."""

_LABELS = {"part_kind", "part_delta_kind", "provider_name", "id", "tool_call_id"}
"""The fields that an empty part or delta has too."""


class BoundedModel(LightWrapperModel):
    """Fails a response that is too long, or that has no output for `timeout`, whatever the model's transport."""

    def __init__(self, wrapped: Model, timeout: float | None = None) -> None:
        super().__init__(wrapped)
        self._timeout = timeout

    async def request(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ai.ModelResponse:
        async with _OutputClock(self.model_name, self._timeout_for(model_settings)).waiting():
            return await self.wrapped.request(messages, model_settings, model_request_parameters)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        request = self.wrapped.request_stream(messages, model_settings, model_request_parameters, run_context)
        clock = _OutputClock(self.model_name, self._timeout_for(model_settings))
        async with AsyncExitStack() as stack:
            async with clock.waiting():
                stream: Any = await stack.enter_async_context(request)
            # pydantic-ai reads and sets a stream's private fields, so another object cannot stand in for it.
            stream.__class__, stream.bounded_events = _bounded(stream.__class__), _BoundedEvents(clock)
            yield stream

    def _timeout_for(self, settings: ModelSettings | None) -> float:
        """The `timeout` setting of a user's own model can only lengthen the wait, since its SDK may retry after it."""
        setting = {**(self.settings or {}), **(settings or {})}.get("timeout")
        seconds = getattr(setting, "read", setting)
        return self._timeout or max(DEFAULT_HTTP_TIMEOUT, seconds if isinstance(seconds, int | float) else 0)


class _OutputClock:
    """Adds up the time spent waiting for a model since its last output. The reader's own time does not count."""

    def __init__(self, model_name: str, timeout: float) -> None:
        self._model_name = model_name
        self._timeout = timeout
        self.waited = 0.0

    @asynccontextmanager
    async def waiting(self) -> AsyncGenerator[None]:
        began, deadline = time.monotonic(), asyncio.timeout(self._timeout - self.waited)
        try:
            async with deadline:
                yield
        except TimeoutError:
            if not deadline.expired():
                raise
            message = f"It sent no output in {self._timeout:g} s"
            raise ModelTimeoutError(self._model_name, message, phase="read") from None
        self.waited += time.monotonic() - began


class _BoundedEvents(AsyncIterator[ai.ModelResponseStreamEvent]):
    """Passes on the events of `source`, and counts their size and the time between them."""

    def __init__(self, clock: _OutputClock) -> None:
        self.source: Any = None
        self._clock = clock
        self._size = 0

    async def __anext__(self) -> ai.ModelResponseStreamEvent:
        async with self._clock.waiting():
            event: ai.ModelResponseStreamEvent = await anext(self.source)
        if isinstance(event, ai.PartStartEvent | ai.PartDeltaEvent):
            if size := _size_of(event.part if isinstance(event, ai.PartStartEvent) else event.delta):
                self._clock.waited = 0
            self._size += size + EVENT_OVERHEAD
            if self._size > response_limits.MAX_STREAM_BYTES:
                raise response_limits.ResponseTooLarge(response_limits.MAX_STREAM_BYTES)
        return event

    async def aclose(self) -> None:
        if close := getattr(self.source, "aclose", None):
            await close()


@cache
def _bounded(base: type[StreamedResponse]) -> type[StreamedResponse]:
    class BoundedStream(base):
        bounded_events: _BoundedEvents

        def __aiter__(self) -> AsyncIterator[ai.ModelResponseStreamEvent]:
            events, bounded = super().__aiter__(), self.bounded_events
            if bounded.source is None:
                bounded.source = events
            # After a peek at the first event, the stream gives an iterator that already reads from ours.
            return bounded if events is bounded.source else events

    return base if base.__name__ == BoundedStream.__name__ else BoundedStream


def _size_of(content: object) -> int:
    """The characters and bytes in a part or a delta: its text, arguments, signature, file and so on."""
    match content:
        case str() | bytes():
            return len(content)
        case dict():
            return sum(map(_size_of, cast("Iterable[object]", content.items())))
        case list() | tuple():
            return sum(map(_size_of, cast("Iterable[object]", content)))
        case _ if is_dataclass(content):
            return sum(_size_of(getattr(content, f.name)) for f in fields(content) if f.name not in _LABELS)
        case _:
            return int(content is not None)
