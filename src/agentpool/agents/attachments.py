"""Puts files into a form that a model can take: text as text, and a note in place of what it cannot read.

What a model is not shown because its provider refuses it, or because it does not fit. The stored messages all stay.

A provider does not say reliably which part of a request it refuses. So the request is sent again without each likely
part in turn. The response that follows records what was left out, and later turns of that model leave it out at once.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from pydantic_ai import exceptions
from pydantic_ai import messages as ai
from pydantic_ai._file_input import registered_media_type, unsupported_file_input
from pydantic_ai._utils import is_text_like_media_type
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.profiles import ModelProfile

from agentpool.decoding import decode_text
from agentpool.messages import File, Message, Part, ProviderPart, Reasoning, Text, ToolCall, ToolResult, as_text
from agentpool.models.failures import describe_failure, is_overflow

_MEDIA = ("image/", "audio/", "video/", "application/pdf")


def for_model(messages: Sequence[ai.ModelMessage], model: Model) -> list[ai.ModelMessage]:
    """The messages, with each file of a prompt or a tool's result in the form that suits the model."""
    return [
        replace(message, parts=[_part_for(part, model) for part in message.parts])
        if isinstance(message, ai.ModelRequest) and any(map(_items, message.parts))
        else message
        for message in messages
    ]


def text_of(file: File) -> str | None:
    """The content of a text file under its name, or None for any other file.

    Clients often give source code and the like no type, or a wrong one: Windows calls a CSV `application/vnd.ms-excel`.
    So the bytes decide, except for pictures, recordings and PDFs.
    """
    if file.data is None or (file.media_type.startswith(_MEDIA) and not is_text_like_media_type(file.media_type)):
        return None
    text = decode_text(file.data)
    return None if text is None else f"[Start of {_label(file)}]\n{text}\n[End of the file]"


def note_for(file: File, reason: str) -> str:
    """What the model reads in place of a file."""
    return f"[You cannot see {_label(file)}: {reason}. If the user asks about it, say so.]"


def _label(file: File) -> str:
    return f"the file {file.name} ({file.media_type})" if file.name else f"a file of type {file.media_type}"


def _items(part: ai.ModelRequestPart) -> Sequence[Any]:
    """The content of a part that has files."""
    if isinstance(part, ai.UserPromptPart) and not isinstance(part.content, str):
        return part.content
    if isinstance(part, ai.ToolReturnPart) and part.files:
        content: Any = part.content
        return cast("list[Any]", content) if isinstance(content, list) else [content]
    return ()


def _part_for(part: ai.ModelRequestPart, model: Model) -> ai.ModelRequestPart:
    items = _items(part)
    return replace(part, content=[_item_for(item, model) for item in items]) if items else part


def _item_for(item: Any, model: Model) -> Any:
    if isinstance(item, ai.BinaryContent):
        media_type = registered_media_type(item.media_type.partition(";")[0].strip().lower())
        file = File(media_type, item.data, name=item.identifier)
        if text := text_of(file):
            return text
        if media_type != item.media_type:
            item = ai.BinaryContent.narrow_type(
                ai.BinaryContent(item.data, media_type=media_type, identifier=file.name)
            )
        is_known = item.is_image or item.is_audio or item.is_video or item.is_document
        if not is_known or is_text_like_media_type(media_type):
            return note_for(file, "it is not text, and the model cannot read this kind of file")
    elif isinstance(item, ai.ImageUrl | ai.AudioUrl | ai.VideoUrl | ai.DocumentUrl):
        file = File(item.kind.removesuffix("-url"), name=item.url)
    else:
        return item
    unreadable = [unsupported_file_input(item, _profile_of(each)) for each in _models_in(model)]
    return note_for(file, f"the model cannot read {unreadable[0]}") if all(unreadable) else item


def _profile_of(model: Model) -> ModelProfile:
    """Where the API has a form for audio, the server decides: pydantic-ai goes by the names of OpenAI's own models."""
    profile = model.profile
    return {**profile, "supports_audio_file_input": True} if "supported_audio_media_types" in profile else profile


def _models_in(model: Model) -> list[Model]:
    return (
        [inner for each in model.models for inner in _models_in(each)] if isinstance(model, FallbackModel) else [model]
    )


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
    if isinstance(error, exceptions.FallbackExceptionGroup):
        return any(map(is_refusal, error.exceptions))
    if isinstance(error, exceptions.ModelAuthenticationError | exceptions.ModelQuotaExceededError) or is_overflow(
        error
    ):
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
    return "\n\n".join([as_text(result.content), *filter(None, map(text_of, result.files))])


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
                parts.append(Text(note_for(part, REFUSED)))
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
    notes = [note_for(result.files[index], REFUSED) for index in refused]
    result = replace(result, files=tuple(file for index, file in enumerate(result.files) if index not in refused))
    if limit is not None and (short := shorten(whole := result_text(result), limit)) != whole:
        result = replace(result, content=short, files=tuple(f for f in result.files if not text_of(f)))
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
