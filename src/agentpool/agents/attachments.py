"""Converts attached files to a form that a model accepts: text files to text, and unreadable files to a note."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from pydantic_ai import messages as ai
from pydantic_ai.models import Model
from pydantic_ai.profiles import ModelProfile

from agentpool.decoding import decode_text
from agentpool.messages import File
from agentpool.models.lowlevel import is_text_like_media_type, registered_media_type, unsupported_file_input
from agentpool.models.variants import leaf_models

_MEDIA_TYPES = ("image/", "audio/", "video/", "application/pdf")


def adapt_files(messages: Sequence[ai.ModelMessage], model: Model) -> list[ai.ModelMessage]:
    """The messages, with each file of a prompt or a tool's result in the form that suits the model."""
    return [
        replace(message, parts=[_adapt_part(part, model) for part in message.parts])
        if isinstance(message, ai.ModelRequest) and any(map(_content_items, message.parts))
        else message
        for message in messages
    ]


def file_text(file: File) -> str | None:
    """A text file's content between markers with its name, or None for any other file.

    Clients often give source code and the like no type, or a wrong one: Windows calls a CSV `application/vnd.ms-excel`.
    So the bytes decide, except for images, audio, video and PDFs.
    """
    if file.data is None or (file.media_type.startswith(_MEDIA_TYPES) and not is_text_like_media_type(file.media_type)):
        return None
    if (decoded := decode_text(file.data)) is None:
        return None
    text, encoding = decoded
    guess = f". Its encoding was guessed to be {encoding}; if characters look wrong, say so" if encoding else ""
    return f"[Start of {_label(file)}{guess}]\n{text}\n[End of the file]"


def file_note(file: File, reason: str) -> str:
    """The note that the model gets in place of a file."""
    return f"[You cannot see {_label(file)}: {reason}. If the user asks about it, say so.]"


def _label(file: File) -> str:
    return f"the file {file.name} ({file.media_type})" if file.name else f"a file of type {file.media_type}"


def _content_items(part: ai.ModelRequestPart) -> Sequence[Any]:
    """The items of a part that may hold files, and none for any other part."""
    if isinstance(part, ai.UserPromptPart) and not isinstance(part.content, str):
        return part.content
    if isinstance(part, ai.ToolReturnPart) and part.files:
        content: Any = part.content
        return cast("list[Any]", content) if isinstance(content, list) else [content]
    return ()


def _adapt_part(part: ai.ModelRequestPart, model: Model) -> ai.ModelRequestPart:
    items = _content_items(part)
    return replace(part, content=[_adapt_item(item, model) for item in items]) if items else part


def _adapt_item(item: Any, model: Model) -> Any:
    if isinstance(item, ai.BinaryContent):
        media_type = registered_media_type(item.media_type.partition(";")[0].strip().lower())
        file = File(media_type, item.data, name=item.identifier)
        if text := file_text(file):
            return text
        if media_type != item.media_type:
            item = ai.BinaryContent.narrow_type(
                ai.BinaryContent(item.data, media_type=media_type, identifier=file.name)
            )
        is_known = item.is_image or item.is_audio or item.is_video or item.is_document
        if not is_known or is_text_like_media_type(media_type):
            return file_note(file, "it is not text, and the model cannot read this kind of file")
    elif isinstance(item, ai.ImageUrl | ai.AudioUrl | ai.VideoUrl | ai.DocumentUrl):
        file = File(item.kind.removesuffix("-url"), name=item.url)
    else:
        return item
    unreadable = [unsupported_file_input(item, _file_profile(each)) for each in leaf_models(model)]
    return file_note(file, f"the model cannot read {unreadable[0]}") if all(unreadable) else item


def _file_profile(model: Model) -> ModelProfile:
    """Allow audio wherever the API can carry it. pydantic-ai allows it only for OpenAI's own model names."""
    profile = model.profile
    return {**profile, "supports_audio_file_input": True} if "supported_audio_media_types" in profile else profile
