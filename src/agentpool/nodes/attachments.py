"""Puts files into a form that a model can take: text as text, and a note in place of what it cannot read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from pydantic_ai import messages as ai
from pydantic_ai._file_input import registered_media_type, unsupported_file_input
from pydantic_ai._utils import is_text_like_media_type
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.profiles import ModelProfile

from agentpool.decoding import decode_text
from agentpool.messages import File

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
