"""Chat Completions as compatible servers really speak it."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field

from openai import AsyncStream
from openai._streaming import ServerSentEvent, SSEDecoder
from openai.types.chat.chat_completion_chunk import ChatCompletionChunk, Choice, ChoiceDeltaToolCall
from pydantic_ai.messages import ModelResponseStreamEvent
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIChatModelSettings, OpenAIStreamedResponse


class TolerantChatModel(OpenAIChatModel):
    """Skips keep-alives sent as data and partial usage, and keeps apart tool calls that share an index or an id."""

    @property
    def streamed_response_cls(self) -> type[OpenAIStreamedResponse]:
        return _TolerantStream

    async def _process_streamed_response(
        self,
        response: AsyncStream[ChatCompletionChunk],
        model_request_parameters: ModelRequestParameters,
        model_settings: OpenAIChatModelSettings | None = None,
    ) -> OpenAIStreamedResponse:
        # The SDK has no public place between reading an event and parsing its data as JSON.
        response._decoder = _ChunksOnlyDecoder()  # pyright: ignore[reportPrivateUsage]
        return await super()._process_streamed_response(response, model_request_parameters, model_settings)


class _ChunksOnlyDecoder(SSEDecoder):
    def decode(self, line: str) -> ServerSentEvent | None:
        event = super().decode(line)
        return event if event and event.data.lstrip().startswith(("{", "[DONE]")) else None


@dataclass
class _TolerantStream(OpenAIStreamedResponse):
    _calls: list[tuple[int | None, str | None]] = field(default_factory=list[tuple[int | None, str | None]], init=False)
    """The index and id that each call began with. Its place in this list is its true index."""

    async def validate_chunks(self) -> AsyncIterator[ChatCompletionChunk]:
        """Past the lock that pydantic-ai takes for each chunk, at a turn of the event loop apiece."""
        yield await anext(self._response)  # the one that it has peeked at
        async for chunk in self._response._source_iter or self._response:  # pyright: ignore[reportPrivateUsage]
            yield chunk

    def _map_chunk(self, chunk: ChatCompletionChunk) -> Iterator[ModelResponseStreamEvent]:
        if (
            chunk.usage
            and not {"prompt_tokens", "completion_tokens"} <= chunk.usage.model_dump(exclude_none=True).keys()
        ):
            chunk.usage = None
        return super()._map_chunk(chunk)

    def _map_tool_call_delta(self, choice: Choice) -> Iterable[ModelResponseStreamEvent]:
        for delta in choice.delta.tool_calls or ():
            delta.index = self._true_index(delta)
            if any(delta.id == call_id for _, call_id in self._calls[: delta.index]):
                delta.id = None  # so that it is given one of its own
        return super()._map_tool_call_delta(choice)

    def _true_index(self, delta: ChoiceDeltaToolCall) -> int:
        named = bool(delta.function and delta.function.name)
        same_index = [place for place, (index, _) in enumerate(self._calls) if index == delta.index]
        same_call = [place for place in same_index if delta.id and self._calls[place][1] == delta.id]
        if same_call:
            return same_call[-1]
        if same_index and not named:
            return same_index[-1]
        self._calls.append((delta.index, delta.id))
        return len(self._calls) - 1
