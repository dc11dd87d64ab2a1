"""Chat Completions as compatible servers really speak it."""

from __future__ import annotations

import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import cache
from typing import Any, cast

from openai import AsyncStream
from openai._streaming import ServerSentEvent, SSEDecoder
from openai.types.chat import ChatCompletion, ChatCompletionMessageParam
from openai.types.chat.chat_completion_chunk import ChatCompletionChunk, Choice, ChoiceDelta, ChoiceDeltaToolCall
from pydantic_ai.messages import FinishReason, ModelResponse, ModelResponseStreamEvent
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIChatModelSettings, OpenAIStreamedResponse

from agentpool.ids import new_id
from agentpool.models.call_deltas import CallAssembler, StreamedCall
from agentpool.models.finish_reasons import is_failure, standard_reason
from agentpool.models.reasoning_blocks import ReasoningBlocks, blocks_of


class TolerantChatModel(OpenAIChatModel):
    """Skips keep-alives and partial usage, assembles tool calls, and sends a gateway's signed reasoning back."""

    @property
    def streamed_response_cls(self) -> type[OpenAIStreamedResponse]:
        stock = super().streamed_response_cls
        return _TolerantStream if stock is OpenAIStreamedResponse else stock

    async def _process_streamed_response(
        self,
        response: AsyncStream[ChatCompletionChunk],
        model_request_parameters: ModelRequestParameters,
        model_settings: OpenAIChatModelSettings | None = None,
    ) -> OpenAIStreamedResponse:
        # The SDK has no public place between reading an event and parsing it, or between that and its reader.
        stream: Any = response
        stream._decoder = _ChunksOnlyDecoder()
        stream._iterator = _repaired(stream._iterator, CallAssembler(model_request_parameters.tool_defs))
        return await super()._process_streamed_response(response, model_request_parameters, model_settings)

    def _process_response(self, response: ChatCompletion | str, **options: bool) -> ModelResponse:
        choices = response.choices if isinstance(response, ChatCompletion) else None
        message: Any = getattr(choices[0], "message", None) if choices else None
        if calls := getattr(message, "tool_calls", None):
            assembler = CallAssembler(())
            for index, call in enumerate(calls):
                assembler.add(_read_call(call, index))
            message.tool_calls = [_write_call(call, index) for index, call in enumerate(assembler.finish())]
        result = super()._process_response(response, **options)
        if self.streamed_response_cls is _TolerantStream:  # a provider's own class has its own way
            blocks = ReasoningBlocks()
            blocks.add(message.model_extra or {})
            blocks.attach(result.parts, self.system)
        return result

    def _map_finish_reason(self, key: str) -> FinishReason | None:
        return super()._map_finish_reason(key) or standard_reason(key)

    def _map_model_response(self, message: ModelResponse) -> ChatCompletionMessageParam | None:
        mapped = super()._map_model_response(message)
        if mapped is not None and message.provider_url == self.base_url:  # another server may refuse the fields
            cast(dict[str, Any], mapped).update(blocks_of(message))
        return mapped


@cache
def tolerant_class(stock: type[OpenAIChatModel]) -> type[OpenAIChatModel]:
    """A provider's own class for Chat Completions, such as Ollama's, with the behaviour of `TolerantChatModel`."""
    return TolerantChatModel if stock is OpenAIChatModel else type(stock.__name__, (TolerantChatModel, stock), {})


class _ChunksOnlyDecoder(SSEDecoder):
    def decode(self, line: str) -> ServerSentEvent | None:
        event = super().decode(line)
        return event if event and event.data.lstrip().startswith(("{", "[DONE]")) else None


async def _repaired(
    chunks: AsyncGenerator[ChatCompletionChunk], calls: CallAssembler
) -> AsyncGenerator[ChatCompletionChunk]:
    """The chunks as OpenAI would send them, but with all tool calls whole in a last one."""
    with_calls: ChatCompletionChunk | None = None
    reason = ""
    async with aclosing(chunks):
        async for chunk in chunks:
            usage: Any = chunk.usage
            if usage and None in (usage.prompt_tokens, usage.completion_tokens):
                chunk.usage = None
            choice: Any = chunk.choices[0] if chunk.choices else None
            if choice and choice.finish_reason:
                if not (is_failure(reason) or standard_reason(reason)):  # a gateway may add a `stop` of its own
                    reason = standard_reason(str(choice.finish_reason)) or str(choice.finish_reason)
                choice.finish_reason, choice.delta = reason, choice.delta or ChoiceDelta()
            if choice and choice.delta and choice.delta.tool_calls:
                for delta in choice.delta.tool_calls:
                    calls.add(_read_call(delta, delta.index))
                with_calls, choice.delta.tool_calls = chunk, None
            yield chunk
    if with_calls and not is_failure(reason):
        whole = [_write_call(call, index) for index, call in enumerate(calls.finish(cut=reason == "length"))]
        last = Choice(index=0, delta=ChoiceDelta(tool_calls=whole), finish_reason=None)
        yield with_calls.model_copy(update={"choices": [last], "usage": None})


def _read_call(call: Any, index: int | None) -> StreamedCall:
    """The SDK checks no field, so any may be missing."""
    function = getattr(call, "function", None)
    arguments = getattr(function, "arguments", None) or ""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    extra: dict[str, Any] = call.model_extra or {}
    vendors = {name: value for name, value in extra.items() if value and name != "index"}
    return StreamedCall(index, str(call.id or ""), getattr(function, "name", None) or "", text, vendors)


def _write_call(call: StreamedCall, index: int) -> ChoiceDeltaToolCall:
    function = {"name": call.name, "arguments": call.arguments}
    fields: dict[str, Any] = {"index": index, "id": call.id or new_id("call"), "type": "function", "function": function}
    return ChoiceDeltaToolCall.model_construct(**call.extra | fields)


@dataclass
class _TolerantStream(OpenAIStreamedResponse):
    _blocks: ReasoningBlocks = field(default_factory=ReasoningBlocks, init=False)

    async def validate_chunks(self) -> AsyncIterator[ChatCompletionChunk]:
        """Past the lock that pydantic-ai takes for each chunk, at a turn of the event loop apiece."""
        yield await anext(self._response)  # the one that it has peeked at
        async for chunk in self._response._source_iter or self._response:  # pyright: ignore[reportPrivateUsage]
            yield chunk

    def _map_thinking_delta(self, choice: Choice) -> Iterable[ModelResponseStreamEvent]:
        if fields := choice.delta.model_extra:
            self._blocks.add(fields)
        return super()._map_thinking_delta(choice)

    def get(self) -> ModelResponse:
        response = super().get()
        if self._finished:
            self._blocks.attach(response.parts, self.provider_name)
        return response
