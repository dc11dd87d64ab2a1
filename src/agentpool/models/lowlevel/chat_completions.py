"""A Chat Completions model that tolerates the ways in which compatible servers deviate from OpenAI."""

from __future__ import annotations

import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import cache
from typing import Any, cast

from openai import AsyncStream
from openai.types.chat import ChatCompletion, ChatCompletionMessageParam
from openai.types.chat.chat_completion_chunk import ChatCompletionChunk, Choice, ChoiceDelta, ChoiceDeltaToolCall
from pydantic_ai.messages import (
    FinishReason,
    ModelResponse,
    ModelResponsePart,
    ModelResponseStreamEvent,
    TextPart,
    ToolCallPart,
)
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIChatModelSettings, OpenAIStreamedResponse

from agentpool.ids import new_id
from agentpool.models.call_assembly import CallAssembler, StreamedCall
from agentpool.models.failures import is_failed_finish, truncation_reason
from agentpool.models.lowlevel.chat_chunks import read_chunks

_REASONING_FIELDS = ("reasoning_details", "thinking_blocks")
_REASONING_TEXT_KEYS = {"reasoning.text": "text", "reasoning.summary": "summary", "thinking": "thinking"}

_Block = dict[str, Any]


class TolerantChatModel(OpenAIChatModel):
    """Skips keep-alives and partial usage, assembles tool calls, and sends a gateway's signed reasoning back."""

    @property
    def streamed_response_cls(self) -> type[OpenAIStreamedResponse]:
        base = super().streamed_response_cls
        return _TolerantStream if base is OpenAIStreamedResponse else base

    async def _process_streamed_response(
        self,
        response: AsyncStream[ChatCompletionChunk],
        model_request_parameters: ModelRequestParameters,
        model_settings: OpenAIChatModelSettings | None = None,
    ) -> OpenAIStreamedResponse:
        # The SDK has no public hook before it yields a chunk.
        stream: Any = response
        calls = CallAssembler(model_request_parameters.tool_defs)
        stream._iterator = _repair_chunks(read_chunks(response.response), calls)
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
        if self.streamed_response_cls is _TolerantStream:  # a provider's own stream class handles reasoning itself
            blocks = _ReasoningBlocks()
            blocks.add(message.model_extra or {})
            blocks.attach(result.parts, self.system)
        return result

    def _map_finish_reason(self, key: str) -> FinishReason | None:
        return super()._map_finish_reason(key) or truncation_reason(key)

    def _map_model_response(self, message: ModelResponse) -> ChatCompletionMessageParam | None:
        mapped, fields = super()._map_model_response(message), _stored_reasoning_fields(message)
        if mapped and fields and message.provider_url == self.base_url:  # another server may refuse the fields
            cast(dict[str, Any], mapped).update(fields)
        return mapped


@cache
def tolerant_model_class(base: type[OpenAIChatModel]) -> type[OpenAIChatModel]:
    """Combine a provider's own Chat Completions class, such as Ollama's, with `TolerantChatModel`."""
    return TolerantChatModel if base is OpenAIChatModel else type(base.__name__, (TolerantChatModel, base), {})


async def _repair_chunks(
    chunks: AsyncGenerator[ChatCompletionChunk], calls: CallAssembler
) -> AsyncGenerator[ChatCompletionChunk]:
    """The chunks as OpenAI would send them, except that all tool calls come complete in one last chunk."""
    last_call_chunk: ChatCompletionChunk | None = None
    reason = ""
    async with aclosing(chunks):
        async for chunk in chunks:
            usage: Any = chunk.usage
            if usage and None in (usage.prompt_tokens, usage.completion_tokens):
                chunk.usage = None
            choice: Any = chunk.choices[0] if chunk.choices else None
            if choice and choice.finish_reason:
                if not (is_failed_finish(reason) or truncation_reason(reason)):  # a gateway may add a `stop` of its own
                    reason = truncation_reason(str(choice.finish_reason)) or str(choice.finish_reason)
                choice.finish_reason, choice.delta = reason, choice.delta or ChoiceDelta()
            if choice and choice.delta and choice.delta.tool_calls:
                for delta in choice.delta.tool_calls:
                    calls.add(_read_call(delta, delta.index))
                last_call_chunk, choice.delta.tool_calls = chunk, None
            yield chunk
    if last_call_chunk and not is_failed_finish(reason):
        finished = calls.finish(truncated=reason == "length")
        whole = [_write_call(call, index) for index, call in enumerate(finished)]
        last = Choice(index=0, delta=ChoiceDelta(tool_calls=whole), finish_reason=None)
        yield last_call_chunk.model_copy(update={"choices": [last], "usage": None})


def _read_call(call: Any, index: int | None) -> StreamedCall:
    """The SDK validates nothing, so any field may be missing."""
    function = getattr(call, "function", None)
    arguments = getattr(function, "arguments", None) or ""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    extra: dict[str, Any] = call.model_extra or {}
    vendor_fields = {name: value for name, value in extra.items() if value and name != "index"}
    return StreamedCall(index, str(call.id or ""), getattr(function, "name", None) or "", text, vendor_fields)


def _write_call(call: StreamedCall, index: int) -> ChoiceDeltaToolCall:
    function = {"name": call.name, "arguments": call.arguments}
    fields: dict[str, Any] = {"index": index, "id": call.id or new_id("call"), "type": "function", "function": function}
    return ChoiceDeltaToolCall.model_construct(**call.extra | fields)


class _ReasoningBlocks:
    """The signed reasoning of one response: OpenRouter's `reasoning_details` or LiteLLM's `thinking_blocks`.

    Unless the blocks are sent back with the call, the model behind the gateway refuses the tool's result or repeats
    its reasoning. They are attached to the `provider_details` of one part, because those are stored with the session.
    """

    def __init__(self) -> None:
        self._by_field: dict[str, list[_Block]] = {}

    def add(self, fields: Mapping[str, Any]) -> None:
        """Add the blocks in the extra fields of a message or delta. A delta's first block may continue the last."""
        for name in _REASONING_FIELDS:
            if not isinstance(given := fields.get(name), list):
                continue
            if new := [cast(_Block, block).copy() for block in cast(list[object], given) if isinstance(block, dict)]:
                blocks = self._by_field.setdefault(name, [])
                blocks += new[1:] if blocks and _merge_block(blocks[-1], new[0]) else new

    def attach(self, parts: Sequence[ModelResponsePart], provider_name: str) -> None:
        carriers = [part for part in parts if isinstance(part, ToolCallPart | TextPart)]
        if self._by_field and carriers:
            part = carriers[-1]
            part.provider_name = part.provider_name or provider_name
            part.provider_details = {**(part.provider_details or {}), **self._by_field}


def _stored_reasoning_fields(response: ModelResponse) -> dict[str, Any]:
    """The reasoning blocks that were attached to a response, as fields of its message."""
    details = [part.provider_details or {} for part in response.parts]
    return {name: found[name] for found in details for name in _REASONING_FIELDS if name in found}


def _merge_block(block: _Block, piece: _Block) -> bool:
    """Append `piece` to `block` if it continues that block, and return whether it did."""
    key = _REASONING_TEXT_KEYS.get(str(block.get("type")))
    if key is None or any(
        None not in (block.get(name), piece.get(name)) and block[name] != piece[name]
        for name in ("type", "index", "id")
    ):
        return False
    before, text = block.get(key) or "", piece.get(key) or ""
    repeated = piece.get("signature") and text == before  # LiteLLM may send the whole text again with its signature
    if block.get("signature") and piece.get("signature") != block["signature"] and (text or piece.get("signature")):
        return False
    block |= {name: value for name, value in piece.items() if value or name not in block}
    block[key] = before if repeated else before + text
    return True


@dataclass
class _TolerantStream(OpenAIStreamedResponse):
    """A stream that collects signed reasoning blocks."""

    _blocks: _ReasoningBlocks = field(default_factory=_ReasoningBlocks, init=False)

    async def validate_chunks(self) -> AsyncIterator[ChatCompletionChunk]:
        """Skip the lock that pydantic-ai takes for each chunk, which costs an iteration of the event loop."""
        yield await anext(self._response)  # the chunk that pydantic-ai has peeked at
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
