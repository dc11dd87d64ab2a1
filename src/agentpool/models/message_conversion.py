"""Converts between our messages and pydantic-ai's. The store never holds the library's own format."""

from __future__ import annotations

import contextlib
import re
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from hashlib import sha256
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_ai import messages as ai
from pydantic_ai.models import Model
from pydantic_ai.usage import RequestUsage

from agentpool.decoding import well_formed
from agentpool.ids import new_id
from agentpool.messages import (
    File,
    Message,
    Native,
    Outcome,
    Part,
    ProviderPart,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    Usage,
    as_json,
    since_summary,
)

NO_RESULT = "The turn ended before this call gave a result. Whether it took effect is unknown."
EMPTY_PROMPT = "(empty message)"
OUTPUT_ACCEPTED = "Final result processed."
OUTPUT_REJECTED = "The result was not accepted."

_INVALID_NAME_CHARACTER = re.compile(r"[^a-zA-Z0-9_-]")
_GENERATED_IDENTIFIER = re.compile(r"[0-9a-f]{6}")
_PART_FIELDS = ("id", "signature", "tool_call_id", "tool_kind", "provider_name", "provider_details")
_RESPONSE_FIELDS = ("provider_name", "provider_url", "provider_response_id", "canonical_system")
_MODEL_OUTCOMES: dict[Outcome, Any] = {"success": "success", "failed": "failed", "rejected": "denied"}
_STORED_OUTCOMES: dict[str, Outcome] = {"success": "success", "denied": "rejected"}

# OpenAI allows at most 40 characters, and Anthropic and Bedrock allow only these.
_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")
_MISTRAL_MODELS = re.compile(r"(mis|mix|codes|devs|magis|minis|pix)tral", re.IGNORECASE)
_ISSUER_KEY = "id_issuer"


def to_model_history(messages: Sequence[Message], *, unfinished: Message | None = None) -> list[ai.ModelMessage]:
    """The history for a model, in which every call has a result.

    If `unfinished` is given, the history ends with that response, so that pydantic-ai runs its calls.
    """
    history: list[ai.ModelMessage] = []
    # An external agent may go on talking, or make further calls, before a result arrives.
    all_results = {result.call_id: result for message in messages for result in message.results}
    for response, following in _exchanges(since_summary(messages)):
        if response is not None:
            parts = [converted for part in _sendable_parts(response) if (converted := _response_part(part))]
            extra = {name: value for name, value in (response.native or {}).items() if name in _RESPONSE_FIELDS}
            if response is not unfinished:
                parts = [
                    replace(p, tool_name=_valid_tool_name(p.tool_name)) if p.part_kind == "tool-call" else p
                    for p in parts
                ]
            history.append(ai.ModelResponse(parts, model_name=response.model, timestamp=response.created_at, **extra))
            if response is unfinished:
                break
        results = ChainMap({result.call_id: result for message in following for result in message.results}, all_results)
        returns = [_return_part(call, results) for call in (response.calls if response else ())]
        if response is not None:
            accepted = any(message.role == "assistant" for message in following)
            returns += [
                ai.ToolReturnPart(
                    call["tool_name"], OUTPUT_ACCEPTED if accepted else OUTPUT_REJECTED, call["tool_call_id"]
                )
                for call in _opaque_parts(response, "tool-call")
            ]
        prompts = [prompt_part(message) for message in following if message.role == "user"]
        if returns or prompts:
            history.append(ai.ModelRequest([*returns, *prompts]))
    return history


def remove_messages(
    history: Sequence[ai.ModelMessage], hidden: Sequence[Message], shown: Sequence[Message]
) -> list[ai.ModelMessage]:
    """Remove the `hidden` messages from a history. Parts that are in no transcript, such as retry prompts, stay."""
    kept = _identifiers(shown)
    removed = _identifiers(hidden) - kept
    rest: list[ai.ModelMessage] = []
    skipping = False  # the results of a removed response's calls are removed too
    for message in history:
        if isinstance(message, ai.ModelResponse):
            identifiers = {message.timestamp, *(call.tool_call_id for call in message.tool_calls)}
            if not (skipping := not identifiers.isdisjoint(removed)):
                rest.append(message)
        elif skipping:
            if prompts := [p for p in message.parts if isinstance(p, ai.UserPromptPart) and p.timestamp in kept]:
                rest.append(replace(message, parts=prompts))
        elif parts := [p for p in message.parts if not (isinstance(p, ai.UserPromptPart) and p.timestamp in removed)]:
            rest.append(replace(message, parts=parts))
    return rest


def replace_results(
    history: Sequence[ai.ModelMessage], messages: Sequence[Message], results: Sequence[ToolResult]
) -> list[ai.ModelMessage]:
    """Replace the history's results for the same calls with `results`. The calls are those of `messages`."""
    ids = {call.id: provider_id(call) for message in messages for call in message.calls}
    contents = {ids.get(result.call_id): result_content(result) for result in results}

    def with_new_result(part: ai.ModelRequestPart) -> ai.ModelRequestPart:
        if isinstance(part, ai.ToolReturnPart) and part.tool_call_id in contents:
            return ai.ToolReturnPart(
                part.tool_name, contents.pop(part.tool_call_id), part.tool_call_id, outcome=part.outcome
            )
        return part

    # Newest first, since a client's history may use an id twice.
    newest_first = [
        replace(m, parts=[*map(with_new_result, m.parts)]) if m.kind == "request" else m for m in reversed(history)
    ]
    return newest_first[::-1]


def repair_surrogates(response: ai.ModelResponse) -> None:
    """Join the surrogate pairs that a stream split between deltas. Lone halves cannot be sent back to a model."""
    for part in response.parts:
        if isinstance(part, ai.TextPart | ai.ThinkingPart):
            part.content = well_formed(part.content)
        elif isinstance(part, ai.ToolCallPart) and isinstance(part.args, str):
            part.args = well_formed(part.args)


def stored_parts(response: ai.ModelResponse, *, structured: bool, output_tools: Collection[str]) -> Iterator[Part]:
    """A response's parts for the transcript, without unvalidated output and calls of output tools.

    A provider may require a response with reasoning to be sent back complete. In such a response those parts are
    kept as `ProviderPart`, which clients do not see.
    """
    has_reasoning = any(isinstance(part, ai.ThinkingPart) or part.provider_details for part in response.parts)
    for part, stored in zip(response.parts, _convert_parts(response), strict=True):
        is_output_call = stored.type == "tool_call" and stored.name in output_tools
        if not (is_output_call or (structured and stored.type == "text")):
            yield stored
        elif has_reasoning:
            yield ProviderPart(_part_adapter().dump_python(part, mode="json"))


def opaque_text(text: Text) -> ProviderPart:
    """A model's text as a part that is sent back to the model and hidden from clients."""
    return ProviderPart(_part_adapter().dump_python(ai.TextPart(text.text, **text.native or {}), mode="json"))


def native_fields(response: ai.ModelResponse) -> Native:
    """The provider's fields that are stored with a response and sent back with it."""
    return _pick_fields(response, _RESPONSE_FIELDS)


def stored_usage(usage: RequestUsage) -> Usage:
    cost = None if usage.cost is None else float(usage.cost)
    reasoning = usage.output_reasoning_tokens or usage.details.get("reasoning_tokens", 0)
    return Usage(1, usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, reasoning, cost)


def stored_result(call: ToolCall, part: ai.ToolReturnPart) -> ToolResult:
    outcome = _STORED_OUTCOMES.get(part.outcome, "failed")
    plain = outcome != "failed" and not part.files
    content = as_json(part.content if plain else part.model_response_str(wrap_if_error=False))
    files = (stored_file(file) for file in part.files if isinstance(file, ai.BinaryContent | ai.FileUrl))
    return ToolResult(call.id, call.name, content, outcome, tuple(files))


def stored_file(file: ai.BinaryContent | ai.FileUrl) -> File:
    """An `identifier` is the file's name, unless pydantic-ai has made it up."""
    name = None if _GENERATED_IDENTIFIER.fullmatch(file.identifier) else file.identifier
    if isinstance(file, ai.BinaryContent):
        return File(file.media_type, file.data, name=name)
    return File(file.media_type, url=file.url, name=name)


def result_content(result: ToolResult) -> Any:
    if not result.files:
        return result.content
    text = [] if result.content == "" else [result.content]  # Anthropic refuses an empty block
    return [*text, *map(file_content, result.files)]


def provider_id(call: ToolCall) -> str:
    """The id by which the model knows a call."""
    return (call.native or {}).get("tool_call_id", call.id)


def _convert_parts(response: ai.ModelResponse) -> Iterator[Part]:
    for part in response.parts:
        native = _pick_fields(part, _PART_FIELDS)
        match part:
            case ai.TextPart():
                yield Text(part.content, native)
            case ai.ThinkingPart():
                yield Reasoning(part.content, native)
            case ai.ToolCallPart():
                yield ToolCall(new_id("call"), part.tool_name, as_json(part.args_as_dict()), native)
            case ai.FilePart():
                yield stored_file(part.content)
            case _:
                yield ProviderPart(_part_adapter().dump_python(part, mode="json"))


def _identifiers(messages: Sequence[Message]) -> set[object]:
    """The values that identify messages in a model's history: their timestamps and their calls' ids."""
    return {mark for message in messages for mark in (message.created_at, *map(provider_id, message.calls))}


def _exchanges(messages: Sequence[Message]) -> list[tuple[Message | None, list[Message]]]:
    """Each response that neither failed nor is empty, with the messages after it. The first pair has no response."""
    exchanges: list[tuple[Message | None, list[Message]]] = [(None, [])]
    for message in messages:
        response, following = exchanges[-1]
        if message.role != "assistant" or (response and _repeats_output(message, response)):
            following.append(message)
        elif message.status != "failed" and (message.text.strip() or message.calls or _holds_output(message)):
            exchanges.append((message, []))
    return exchanges


def _opaque_parts(message: Message, kind: str) -> list[dict[str, Any]]:
    """The parts of one kind that `stored_parts` hid from clients."""
    return [
        part.native for part in message.parts if isinstance(part, ProviderPart) and part.native.get("part_kind") == kind
    ]


def _holds_output(message: Message) -> bool:
    return bool(_opaque_parts(message, "tool-call") or (not message.calls and _opaque_parts(message, "text")))


def _repeats_output(message: Message, response: Message) -> bool:
    """Whether a message is the validated copy, written for clients, of the structured output in `response`."""
    is_copy = message.model is None and (message.run_id, message.node) == (response.run_id, response.node)
    return is_copy and message.status == "complete" and _holds_output(response)


def _sendable_parts(response: Message) -> Sequence[Part]:
    """Providers refuse a text that is only white space."""
    if response.text.strip() or any(isinstance(part, Reasoning) for part in response.parts):
        return response.parts
    return [part for part in response.parts if not isinstance(part, Text)]


def _valid_tool_name(name: str) -> str:
    """A model may invent a tool name that its own provider refuses in the next request."""
    return _INVALID_NAME_CHARACTER.sub("_", name)[:64] or "unnamed"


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
        case ProviderPart():
            with contextlib.suppress(ValidationError):  # stored by another version of the library
                return _part_adapter().validate_python(part.native)
        case File() | ToolResult():
            pass
    return None


def _return_part(call: ToolCall, results: Mapping[str, ToolResult]) -> ai.ToolReturnPart:
    result = results.get(call.id) or ToolResult(call.id, call.name, NO_RESULT, "failed")
    part = ai.ToolReturnPart(
        _valid_tool_name(call.name), result_content(result), provider_id(call), outcome=_MODEL_OUTCOMES[result.outcome]
    )
    # Tools that a tool search found stay available only if its result has the search's own part type.
    kind = (call.native or {}).get("tool_kind")
    return ai.ToolReturnPart.narrow_type(part, tool_kind=kind) if kind else part


def prompt_part(message: Message) -> ai.UserPromptPart:
    if not message.files:
        return ai.UserPromptPart(message.text if message.text.strip() else EMPTY_PROMPT, timestamp=message.created_at)
    parts = (part for part in message.parts if isinstance(part, File) or (isinstance(part, Text) and part.text.strip()))
    content = [file_content(part) if isinstance(part, File) else part.text for part in parts]
    return ai.UserPromptPart(content, timestamp=message.created_at)


def file_content(file: File) -> ai.UserContent:
    if file.data is not None:
        return ai.BinaryContent.narrow_type(
            ai.BinaryContent(file.data, media_type=file.media_type, identifier=file.name)
        )
    kinds = {"image": ai.ImageUrl, "audio": ai.AudioUrl, "video": ai.VideoUrl}
    kind, _, subtype = file.media_type.partition("/")
    media_type = None if subtype == "*" else file.media_type
    return kinds.get(kind, ai.DocumentUrl)(file.url or "", media_type=media_type, identifier=file.name)


def _pick_fields(source: object, names: Sequence[str]) -> Native:
    values = {name: value for name in names if (value := getattr(source, name, None)) is not None}
    return as_json(values) if values else None


@cache
def _part_adapter() -> TypeAdapter[ai.ModelResponsePart]:
    return TypeAdapter(ai.ModelResponsePart)


class CallIdMapper:
    """Maps tool call ids to ones that a model accepts, since a history may hold the calls of several providers.

    The model's own ids stay unchanged, since some encode a signature or the tool's name.
    """

    def __init__(self, model: Model) -> None:
        self._system = model.system
        self._allowed = _MISTRAL_ID if _MISTRAL_MODELS.search(model.model_name) else _PORTABLE_ID
        self._issuer = _portable_digest(f"{model.model_name} {model.base_url}")  # an address may hold a secret

    def record_issuer(self, response: ai.ModelResponse) -> None:
        """Record on each call with a non-portable id that this model issued it. The record is stored with the call."""
        for call in response.tool_calls:
            if not self._allowed.fullmatch(call.tool_call_id):
                call.provider_name = call.provider_name or self._system
                call.provider_details = {**(call.provider_details or {}), _ISSUER_KEY: self._issuer}

    def map_ids(self, messages: list[ai.ModelMessage]) -> list[ai.ModelMessage]:
        """The messages with acceptable ids. Replacements are deterministic, so that prompt caches stay valid."""
        mapped: list[ai.ModelMessage] = []
        taken: set[str] = set()
        renamed: dict[str, str] = {}
        for message in messages:
            if isinstance(message, ai.ModelResponse):
                for call in message.tool_calls:
                    renamed.pop(call.tool_call_id, None)
                    # Some servers number each response's calls from zero, and Anthropic refuses a repeated id.
                    repeated = call.tool_call_id in taken and message.provider_name != self._system
                    if repeated or not self._accepts(call):
                        renamed[call.tool_call_id] = _portable_digest(f"{call.tool_call_id} {len(taken)}")
                    taken.add(renamed.get(call.tool_call_id, call.tool_call_id))
            mapped.append(_with_ids(message, renamed) if renamed else message)
        return mapped

    def _accepts(self, call: ai.ToolCallPart) -> bool:
        own = (call.provider_details or {}).get(_ISSUER_KEY) == self._issuer
        return own or bool(self._allowed.fullmatch(call.tool_call_id))


def _with_ids(message: ai.ModelMessage, renamed: dict[str, str]) -> ai.ModelMessage:
    parts: list[Any] = [
        replace(part, tool_call_id=renamed[part.tool_call_id])
        if isinstance(part, ai.ToolCallPart | ai.ToolReturnPart) and part.tool_call_id in renamed
        else part
        for part in message.parts
    ]
    return replace(message, parts=parts)


def _portable_digest(text: str) -> str:
    """Nine letters and digits: a form of id that every provider accepts."""
    return sha256(text.encode(errors="replace")).hexdigest()[:9]
