"""Leaves content out of a model request because the provider refuses it, or because it does not fit.

Providers do not reliably say which part of a request they refuse, so the request is repeated without each likely part
in turn. The response that follows records the omissions, and later requests to that model apply them from the start.
Stored messages keep all their content.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai import exceptions as ai
from pydantic_ai.messages import INVALID_JSON_KEY

from agentpool.agents.attachments import file_note, file_text
from agentpool.messages import File, Message, Part, ProviderPart, Reasoning, Text, ToolCall, ToolResult, as_text
from agentpool.models.failures import describe_failure, is_overflow

Omissions = Mapping[str, int]
"""What to leave out, keyed by `MESSAGE_ID/KIND`.

The kinds are `text`, `malformed` (arguments that are not a JSON object), `calls` (all arguments), `replay` (reasoning
and other provider data), `file-N`, `file-N-M` (a file in a result) and `result`. For `result` the value is the number
of bytes to keep. For the others it is 0.
"""

NATIVE_KEY = "omissions"
REFUSED = "the model's provider refused the request that held it"
OMITTED_TEXT = f"[This was left out, because {REFUSED}.]"
OMITTED_RESULT = f"[The tool ran and succeeded. Its result was left out, because {REFUSED}.]"
OMITTED_ARGUMENTS = f"[This call was made with arguments. They were left out, because {REFUSED}.]"
SINGLE_FILE_TRIES = 4

# What a refusal's wording blames: the content of a message, or the account, the model or a setting.
_BLAMES_CONTENT = re.compile(
    r"\b(image|audio|video|file|pdf|document|media|mime|multimodal|content|flagged|signature|encrypted)", re.IGNORECASE
)
_BLAMES_SETUP = re.compile(r"\b(api.?key|billing|credits?|balance|temperature|top_[pk]|tool_choice)\b", re.IGNORECASE)


def recorded(messages: Sequence[Message], model: str) -> dict[str, int]:
    """The omissions that earlier responses of this model recorded."""
    records = (message.native[NATIVE_KEY] for message in messages if message.native and NATIVE_KEY in message.native)
    return {key: value for record in records for key, value in record.get(model, {}).items()}


def with_record(response: Message, model: str, omissions: Omissions) -> Message:
    """The response, with a record of what its request left out."""
    return replace(response, native={**(response.native or {}), NATIVE_KEY: {model: dict(omissions)}})


def apply(messages: Sequence[Message], omissions: Omissions) -> Sequence[Message]:
    """The messages as the model is shown them."""
    if not omissions:
        return messages
    affected = {key.rpartition("/")[0] for key in omissions}
    return [_apply_to_message(message, omissions) if message.id in affected else message for message in messages]


def is_refusal(error: BaseException) -> bool:
    """Whether the error may be due to some content of the messages, so that a request without it could succeed."""
    if isinstance(error, ai.FallbackExceptionGroup):
        return any(map(is_refusal, error.exceptions))
    if isinstance(error, ai.ModelAuthenticationError | ai.ModelQuotaExceededError) or is_overflow(error):
        return False
    if failure := describe_failure(error):
        return failure.code == "model_refused" and (_blames_content(error) or not _BLAMES_SETUP.search(failure.message))
    # pydantic-ai raises these for content that it cannot put into a request.
    return isinstance(error, ValueError | RuntimeError)


def candidates(
    refusal: Exception, messages: Sequence[Message], own: Collection[str], known: Omissions
) -> Iterator[Omissions]:
    """The omissions to try after a refusal, smallest first. `own` holds the ids of this turn's messages.

    If the refusal does not blame content, the first is empty. Otherwise a passing fault would cost the session a file.
    """
    earlier = [message for message in messages if message.id not in own]
    unanswered = _unanswered_turns(earlier)
    files, old_files = _file_keys(messages), _file_keys(earlier)
    failed = [*(f"{message.id}/text" for message in unanswered), *_file_keys(unanswered)]
    replayed = [f"{message.id}/replay" for message in earlier if any(map(_has_provider_data, message.parts))]
    newest_files = [key for key in reversed(files) if key not in known][:SINGLE_FILE_TRIES]
    options = [[key] for key in newest_files]
    options += [old_files, replayed, failed, files]
    if unanswered and unanswered[-1] is earlier[-1]:
        # The previous turn failed too, so the provider has never accepted a request with the last answer in it.
        last_answer = [f"{message.id}/text" for message in earlier if message.is_answer][-1:]
        failed = failed + [f"{m.id}/malformed" for m in unanswered if any(map(_is_malformed, m.calls))]
        options += [failed, failed + replayed + files + last_answer]
        # A model that cannot see a call's arguments may make it again, but the session would otherwise be lost.
        if _blames_content(refusal):
            calls = [f"{message.id}/calls" for message in unanswered if message.calls]
            options += [failed + calls, failed + calls + replayed + files + last_answer]
    distinct = dict.fromkeys(keys for option in options if (keys := frozenset(option).difference(known)))
    if distinct and not _blames_content(refusal):
        yield {}
    yield from (dict.fromkeys(keys, 0) for keys in distinct)


def oversized_texts(messages: Sequence[Message], limit: int) -> dict[str, int]:
    """The omissions that cut the text files of each tool's result to `limit` bytes."""
    results = ((message.id, result) for message in messages for result in message.results if result.files)
    large = ((key, result.files) for key, result in results if sum(len(f.data or b"") for f in result.files) > limit)
    return {result_key(key): limit for key, files in large if any(map(file_text, files))}


def oversized_files(messages: Sequence[Message], limit: int) -> dict[str, int]:
    """The omissions of tools' files that are not text, and have over `limit` bytes."""
    return {
        f"{message.id}/file-{index}-{number}": 0
        for message in messages
        for index, part in enumerate(message.parts)
        if isinstance(part, ToolResult)
        for number, file in enumerate(part.files)
        if len(file.data or b"") > limit and not file_text(file)
    }


def result_key(message_id: str) -> str:
    return f"{message_id}/result"


def result_text(result: ToolResult) -> str:
    """All the text of a result, including its text files."""
    return "\n\n".join([as_text(result.content), *filter(None, map(file_text, result.files))])


def truncate(text: str, limit: int) -> str:
    """The first `limit` bytes of a text, and a note on the rest."""
    if len(data := text.encode(errors="replace")) <= limit:
        return text
    return (
        f"{data[:limit].decode(errors='ignore')}\n[Truncated to fit the context window: these are the first {limit} "
        f"of {len(data)} bytes, and the other {len(data) - limit} were left out.]"
    )


def _blames_content(refusal: BaseException) -> bool:
    failure = describe_failure(refusal)
    return failure is None or bool(_BLAMES_CONTENT.search(failure.message))


def _apply_to_message(message: Message, omissions: Omissions) -> Message:
    def omits(what: str) -> bool:
        return f"{message.id}/{what}" in omissions

    parts: list[Part] = []
    for index, part in enumerate(message.parts):
        match part:
            case File() if omits(f"file-{index}"):
                parts.append(Text(file_note(part, REFUSED)))
            case Text() if omits("text"):
                parts.append(Text(OMITTED_TEXT))
            case ToolResult():
                refused = [n for n in range(len(part.files)) if omits(f"file-{index}-{n}")]
                note = OMITTED_RESULT if part.outcome == "success" else OMITTED_TEXT  # or the model may call again
                result = replace(part, content=note) if omits("text") else part
                parts.append(_apply_to_result(result, refused, omissions.get(result_key(message.id))))
            case ToolCall() if omits("malformed") and _is_malformed(part):
                parts.append(replace(part, arguments={}, native=None))
            case ToolCall() if omits("calls"):
                parts.append(replace(part, arguments={"note": OMITTED_ARGUMENTS}, native=None))
            case Text() | ToolCall() if omits("replay"):
                parts.append(replace(part, native=None))
            case Reasoning() | ProviderPart() if omits("replay") or omits("text"):
                pass
            case _:
                parts.append(part)
    return replace(message, parts=tuple(parts))


def _apply_to_result(result: ToolResult, refused: Sequence[int], limit: int | None) -> ToolResult:
    notes = [file_note(result.files[index], REFUSED) for index in refused]
    result = replace(result, files=tuple(file for index, file in enumerate(result.files) if index not in refused))
    if limit is not None and (short := truncate(whole := result_text(result), limit)) != whole:
        result = replace(result, content=short, files=tuple(f for f in result.files if not file_text(f)))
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


def _is_malformed(call: ToolCall) -> bool:
    """Whether the arguments could not be parsed, so that the tool did not run."""
    return call.arguments.keys() == {INVALID_JSON_KEY}


def _has_provider_data(part: Any) -> bool:
    """Whether a part has signed or encrypted data, which may expire or belong to another account."""
    return isinstance(part, Reasoning | ProviderPart) or "provider_details" in (getattr(part, "native", None) or {})


def _unanswered_turns(messages: Sequence[Message]) -> list[Message]:
    """The messages of the turns that ended without an answer."""
    turns: list[list[Message]] = []
    for message in messages:
        if message.role == "user" or not turns:
            turns.append([])
        turns[-1].append(message)
    return [message for turn in turns if not any(m.is_answer and m.text for m in turn) for message in turn]
