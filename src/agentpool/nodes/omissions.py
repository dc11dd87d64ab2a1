"""What a model is not shown because its provider refuses it, or because it does not fit. The stored messages all stay.

A provider does not say reliably which part of a request it refuses. So the request is sent again without each likely
part in turn. The response that follows records what was left out, and later turns of that model leave it out at once.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai import exceptions as ai

from agentpool.messages import File, Message, Part, ProviderPart, Reasoning, Text, ToolCall, ToolResult, as_text
from agentpool.models.failures import describe_failure, is_overflow
from agentpool.nodes import attachments

Omissions = Mapping[str, int]
"""By `MESSAGE_ID/WHAT`. For `result`, the value is the number of bytes that are kept; for all else it is 0."""

NATIVE_KEY = "omissions"
REFUSED = "the model's provider refused the request that held it"
OMITTED_TEXT = f"[This was left out, because {REFUSED}.]"
SINGLE_FILE_TRIES = 4


def recorded(messages: Sequence[Message], model: str) -> dict[str, int]:
    """What earlier requests to this model had to leave out."""
    records = (message.native[NATIVE_KEY] for message in messages if message.native and NATIVE_KEY in message.native)
    return {key: value for record in records for key, value in record.get(model, {}).items()}


def with_record(response: Message, model: str, omissions: Omissions) -> Message:
    return replace(response, native={**(response.native or {}), NATIVE_KEY: {model: dict(omissions)}})


def apply(messages: Sequence[Message], omissions: Omissions) -> Sequence[Message]:
    if not omissions:
        return messages
    affected = {key.rpartition("/")[0] for key in omissions}
    return [_reduced(message, omissions) if message.id in affected else message for message in messages]


def is_refusal(error: BaseException) -> bool:
    """Whether the cause may be something in the messages, so that a request without it could succeed."""
    if isinstance(error, ai.FallbackExceptionGroup):
        return any(map(is_refusal, error.exceptions))
    if isinstance(error, ai.ModelAuthenticationError | ai.ModelQuotaExceededError) or is_overflow(error):
        return False
    if failure := describe_failure(error):
        return failure.code == "model_refused"
    # What pydantic-ai raises for content that it cannot put into a request.
    return isinstance(error, ValueError | RuntimeError)


def candidates(messages: Sequence[Message], own: Collection[str], known: Omissions) -> Iterator[Omissions]:
    """What to leave out of a refused request, the smallest loss first. `own` has the ids of this turn's messages."""
    earlier = [message for message in messages if message.id not in own]
    unanswered = _unanswered(earlier)
    files, old_files = _file_keys(messages), _file_keys(earlier)
    failed = [*(f"{message.id}/text" for message in unanswered), *_file_keys(unanswered)]
    replayed = [f"{message.id}/replay" for message in earlier if any(map(_is_for_provider, message.parts))]
    options = [*([key] for key in [key for key in files if key not in known][::-1][:SINGLE_FILE_TRIES])]
    options += [old_files, replayed, failed, files]
    if unanswered and unanswered[-1] is earlier[-1]:
        # The turn before failed too, and the provider has yet to accept a request that holds the last answer.
        last_answer = [f"{message.id}/text" for message in earlier if _is_answer(message)][-1:]
        calls = [f"{message.id}/calls" for message in unanswered if message.calls]
        options += [failed + calls, failed + calls + replayed + files + last_answer]
    seen: list[set[str]] = [set()]
    for option in options:
        if (keys := set(option) - known.keys()) not in seen:
            seen.append(keys)
            yield dict.fromkeys(keys, 0)


def result_key(message_id: str) -> str:
    return f"{message_id}/result"


def result_text(result: ToolResult) -> str:
    """All the text of a result, that of its text files included."""
    return "\n\n".join([as_text(result.content), *filter(None, map(attachments.text_of, result.files))])


def shorten(text: str, limit: int) -> str:
    """The first `limit` bytes of a text, and a note on the rest."""
    if len(data := text.encode(errors="replace")) <= limit:
        return text
    return (
        f"{data[:limit].decode(errors='ignore')}\n[Truncated to fit the context window: these are the first {limit} "
        f"of {len(data)} bytes, and the other {len(data) - limit} were left out.]"
    )


def _reduced(message: Message, omissions: Omissions) -> Message:
    def omits(what: str) -> bool:
        return f"{message.id}/{what}" in omissions

    parts: list[Part] = []
    for index, part in enumerate(message.parts):
        match part:
            case File() if omits(f"file-{index}"):
                parts.append(Text(attachments.note_for(part, REFUSED)))
            case Text() if omits("text"):
                parts.append(Text(OMITTED_TEXT))
            case ToolResult():
                refused = [n for n in range(len(part.files)) if omits(f"file-{index}-{n}")]
                result = replace(part, content=OMITTED_TEXT) if omits("text") else part
                parts.append(_reduced_result(result, refused, omissions.get(result_key(message.id))))
            case ToolCall() if omits("calls"):
                parts.append(replace(part, arguments={}, native=None))
            case Text() | ToolCall() if omits("replay"):
                parts.append(replace(part, native=None))
            case Reasoning() | ProviderPart() if omits("replay") or omits("text"):
                pass
            case _:
                parts.append(part)
    return replace(message, parts=tuple(parts))


def _reduced_result(result: ToolResult, refused: Sequence[int], limit: int | None) -> ToolResult:
    notes = [attachments.note_for(result.files[index], REFUSED) for index in refused]
    result = replace(result, files=tuple(file for index, file in enumerate(result.files) if index not in refused))
    if limit is not None and (short := shorten(whole := result_text(result), limit)) != whole:
        result = replace(result, content=short, files=tuple(f for f in result.files if not attachments.text_of(f)))
    return replace(result, content="\n".join([as_text(result.content), *notes])) if notes else result


def _file_keys(messages: Sequence[Message]) -> list[str]:
    keys: list[str] = []
    for message in messages:
        for index, part in enumerate(message.parts):
            if isinstance(part, File):
                keys.append(f"{message.id}/file-{index}")
            elif isinstance(part, ToolResult):
                keys += [f"{message.id}/file-{index}-{n}" for n in range(len(part.files))]
    return keys


def _is_for_provider(part: Any) -> bool:
    """Whether a part has signed or encrypted data, which may expire or belong to another account."""
    return isinstance(part, Reasoning | ProviderPart) or "provider_details" in (getattr(part, "native", None) or {})


def _is_answer(message: Message) -> bool:
    return message.role == "assistant" and message.status == "complete" and not message.calls


def _unanswered(messages: Sequence[Message]) -> list[Message]:
    """The messages of the turns that ended without an answer."""
    turns: list[list[Message]] = []
    for message in messages:
        if message.role == "user" or not turns:
            turns.append([])
        turns[-1].append(message)
    return [message for turn in turns if not any(_is_answer(m) and m.text for m in turn) for message in turn]
