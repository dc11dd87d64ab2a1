"""Between our transcript and pydantic-ai's messages. The store never holds the library's own format."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_ai import messages as ai
from pydantic_ai.usage import RequestUsage

from agentpool.ids import new_id
from agentpool.messages import (
    File,
    Message,
    Native,
    Opaque,
    Outcome,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    Usage,
    as_json,
    since_summary,
    well_formed,
)

NO_RESULT = "The turn ended before this call gave a result. Whether it took effect is unknown."

_PART_FIELDS = ("id", "signature", "tool_call_id", "tool_kind", "provider_name", "provider_details")
_RESPONSE_FIELDS = ("provider_name", "provider_url", "provider_response_id", "canonical_system")
_TO_MODEL: dict[Outcome, Any] = {"success": "success", "failed": "failed", "rejected": "denied"}
_FROM_MODEL: dict[str, Outcome] = {"success": "success", "denied": "rejected"}


def to_model(messages: Sequence[Message], *, unfinished: Message | None = None) -> list[ai.ModelMessage]:
    """The history for a model, in which every call has a result. It ends with `unfinished`, if that is given."""
    history: list[ai.ModelMessage] = []
    # An external agent may go on talking, or make further calls, before a result arrives.
    late = {result.call_id: result for message in messages for result in message.results}
    for response, following in _exchanges(since_summary(messages)):
        if response is not None:
            parts = [converted for part in response.parts if (converted := _response_part(part))]
            extra = response.native or {}
            history.append(ai.ModelResponse(parts, model_name=response.model, timestamp=response.created_at, **extra))
            if response is unfinished:
                break
        results = ChainMap({result.call_id: result for message in following for result in message.results}, late)
        returns = [_return_part(call, results) for call in (response.calls if response else ())]
        prompts = [_prompt_part(message) for message in following if message.role == "user"]
        if returns or prompts:
            history.append(ai.ModelRequest([*returns, *prompts]))
    return history


def without(
    history: Sequence[ai.ModelMessage], hidden: Sequence[Message], shown: Sequence[Message]
) -> list[ai.ModelMessage]:
    """Leave some of the transcript's messages out of a history, which may also hold what no transcript does."""
    kept = _marks(shown)
    gone = _marks(hidden) - kept
    rest: list[ai.ModelMessage] = []
    skipping = False  # a response takes the results of its calls with it
    for message in history:
        if isinstance(message, ai.ModelResponse):
            marks = {message.timestamp, *(call.tool_call_id for call in message.tool_calls)}
            if not (skipping := not marks.isdisjoint(gone)):
                rest.append(message)
        elif skipping:
            if prompts := [p for p in message.parts if isinstance(p, ai.UserPromptPart) and p.timestamp in kept]:
                rest.append(replace(message, parts=prompts))
        elif parts := [p for p in message.parts if not (isinstance(p, ai.UserPromptPart) and p.timestamp in gone)]:
            rest.append(replace(message, parts=parts))
    return rest


def mend(response: ai.ModelResponse) -> None:
    """Join the surrogate pairs that a stream split between deltas. Apart, they cannot be sent back to a model."""
    for part in response.parts:
        if isinstance(part, ai.TextPart | ai.ThinkingPart):
            part.content = well_formed(part.content)
        elif isinstance(part, ai.ToolCallPart) and isinstance(part.args, str):
            part.args = well_formed(part.args)


def parts_of(response: ai.ModelResponse) -> Iterator[Part]:
    for part in response.parts:
        native = _native(part, _PART_FIELDS)
        match part:
            case ai.TextPart():
                yield Text(part.content, native)
            case ai.ThinkingPart():
                yield Reasoning(part.content, native)
            case ai.ToolCallPart():
                yield ToolCall(new_id("call"), part.tool_name, as_json(part.args_as_dict()), native)
            case ai.FilePart():
                yield File(part.content.media_type, part.content.data)
            case _:
                yield Opaque(_response_parts().dump_python(part, mode="json"))


def native_of(response: ai.ModelResponse) -> Native:
    return _native(response, _RESPONSE_FIELDS)


def usage_of(usage: RequestUsage) -> Usage:
    cost = None if usage.cost is None else float(usage.cost)
    reasoning = usage.output_reasoning_tokens or usage.details.get("reasoning_tokens", 0)
    return Usage(1, usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, reasoning, cost)


def result_of(call: ToolCall, part: ai.ToolReturnPart) -> ToolResult:
    outcome = _FROM_MODEL.get(part.outcome, "failed")
    plain = outcome != "failed" and not part.files
    content = as_json(part.content if plain else part.model_response_str(wrap_if_error=False))
    files = (
        File(file.media_type, file.data) if isinstance(file, ai.BinaryContent) else File(file.media_type, url=file.url)
        for file in part.files
        if isinstance(file, ai.BinaryContent | ai.FileUrl)
    )
    return ToolResult(call.id, call.name, content, outcome, tuple(files))


def content_of(result: ToolResult) -> Any:
    return [result.content, *map(_file, result.files)] if result.files else result.content


def provider_id(call: ToolCall) -> str:
    """The id by which the model knows a call."""
    return (call.native or {}).get("tool_call_id", call.id)


def _marks(messages: Sequence[Message]) -> set[object]:
    """What messages can be known by in a model's history: their times, and the ids of their calls."""
    return {mark for message in messages for mark in (message.created_at, *map(provider_id, message.calls))}


def _exchanges(messages: Sequence[Message]) -> list[tuple[Message | None, list[Message]]]:
    """Each response worth showing, with what came after it. The first has no response."""
    exchanges: list[tuple[Message | None, list[Message]]] = [(None, [])]
    for message in messages:
        if message.role != "assistant":
            exchanges[-1][1].append(message)
        elif message.status != "failed" and (message.text or message.calls):
            exchanges.append((message, []))
    return exchanges


def _response_part(part: Part) -> ai.ModelResponsePart | None:
    match part:
        case Text():
            return ai.TextPart(part.text, **part.native or {})
        case Reasoning():
            return ai.ThinkingPart(part.text, **part.native or {})
        case ToolCall():
            native: dict[str, Any] = {"tool_call_id": part.id, **(part.native or {})}
            return ai.ToolCallPart(part.name, part.arguments, **native)
        case File(data=bytes(data)):
            return ai.FilePart(ai.BinaryContent(data, media_type=part.media_type))
        case Opaque():
            with contextlib.suppress(ValidationError):  # written under another version of the library
                return _response_parts().validate_python(part.native)
        case File() | ToolResult():
            pass
    return None


def _return_part(call: ToolCall, results: Mapping[str, ToolResult]) -> ai.ToolReturnPart:
    result = results.get(call.id) or ToolResult(call.id, call.name, NO_RESULT, "failed")
    part = ai.ToolReturnPart(call.name, content_of(result), provider_id(call), outcome=_TO_MODEL[result.outcome])
    # Only a search's own type of result keeps the tools that it found available.
    kind = (call.native or {}).get("tool_kind")
    return ai.ToolReturnPart.narrow_type(part, tool_kind=kind) if kind else part


def _prompt_part(message: Message) -> ai.UserPromptPart:
    if not message.files:
        return ai.UserPromptPart(message.text, timestamp=message.created_at)
    parts = (part for part in message.parts if isinstance(part, File) or (isinstance(part, Text) and part.text))
    content = [_file(part) if isinstance(part, File) else part.text for part in parts]
    return ai.UserPromptPart(content, timestamp=message.created_at)


def _file(file: File) -> ai.UserContent:
    if file.data is not None:
        return ai.BinaryContent.narrow_type(
            ai.BinaryContent(file.data, media_type=file.media_type, identifier=file.name)
        )
    kinds = {"image": ai.ImageUrl, "audio": ai.AudioUrl, "video": ai.VideoUrl}
    kind, _, subtype = file.media_type.partition("/")
    return kinds.get(kind, ai.DocumentUrl)(file.url or "", media_type=None if subtype == "*" else file.media_type)


def _native(source: object, names: Sequence[str]) -> Native:
    values = {name: value for name in names if (value := getattr(source, name, None)) is not None}
    return as_json(values) if values else None


@cache
def _response_parts() -> TypeAdapter[ai.ModelResponsePart]:
    return TypeAdapter(ai.ModelResponsePart)
