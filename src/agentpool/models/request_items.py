"""Splits a model request, and a stored message, into items. Equal content gives an equal item from either."""

from __future__ import annotations

from base64 import urlsafe_b64encode
from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b
from typing import Any, Literal, cast

from pydantic_ai import messages as ai
from pydantic_core import to_json

from agentpool.messages import Message, Reasoning, Text, ToolCall, ToolResult, as_text

ItemRole = Literal["system", "user", "assistant", "tool"]
ItemType = Literal["text", "reasoning", "file", "tool_call", "tool_result", "other"]
Item = tuple[ItemRole, ItemType, str, str]
"""A role, a type, the name of a tool or file, and the content: JSON, unless it is text or reasoning."""

DIGEST_LENGTH = 12

_FILES = ai.BinaryContent | ai.FileUrl


def digest_of(*texts: str) -> str:
    data = "\0".join(texts).encode(errors="replace")
    return urlsafe_b64encode(blake2b(data, digest_size=DIGEST_LENGTH * 3 // 4).digest()).decode()


def split_digests(joined: str) -> list[str]:
    return [joined[start : start + DIGEST_LENGTH] for start in range(0, len(joined), DIGEST_LENGTH)]


def encoded(value: Any) -> str:
    """Any value as JSON."""
    try:
        return to_json(value, bytes_mode="base64", inf_nan_mode="strings", fallback=str).decode()
    except ValueError:  # a lone surrogate, or a cycle
        return as_text([value])[1:-1]


def sent_items(messages: Sequence[ai.ModelMessage]) -> Iterator[Item]:
    """The items of pydantic-ai's messages, in order."""
    for message in messages:
        for part in message.parts:
            match part:
                case ai.UserPromptPart(content=str(text)):
                    yield "user", "text", "", text
                case ai.TextPart():
                    yield "assistant", "text", "", part.content
                case ai.ToolCallPart():
                    yield "assistant", "tool_call", part.tool_name, encoded(part.args_as_dict())
                case ai.ToolReturnPart():
                    yield from _result_items(part)
                case ai.ThinkingPart():
                    yield "assistant", "reasoning", "", part.content
                case ai.UserPromptPart():
                    yield from (_prompt_item(content) for content in part.content)
                case ai.SystemPromptPart():
                    yield "system", "text", "", part.content
                case ai.FilePart():
                    yield _sent_file("assistant", part.content)
                case _:
                    role = "user" if message.kind == "request" else "assistant"
                    yield role, "other", part.part_kind, encoded(getattr(part, "content", getattr(part, "args", None)))


def stored_items(messages: Iterable[Message]) -> Iterator[Item]:
    """Every item that these messages can become, except files. A message's texts may be sent joined, or one by one."""
    for message in messages:
        role = message.role
        if len(message.parts) > 1:
            yield role, "text", "", message.text
        for part in message.parts:
            match part:
                case Text():
                    yield role, "text", "", part.text
                case ToolCall():
                    yield role, "tool_call", part.name, encoded(part.arguments)
                case ToolResult():
                    yield role, "tool_result", part.name, encoded(part.content)
                case Reasoning():
                    yield role, "reasoning", "", part.text
                case _:
                    pass


def _prompt_item(content: object) -> Item:
    if isinstance(content, str):
        return "user", "text", "", content
    return _sent_file("user", content) if isinstance(content, _FILES) else ("user", "other", "", encoded(content))


def _result_items(part: ai.ToolReturnPart) -> Iterator[Item]:
    content: Any = part.content
    if files := part.files:
        pieces = cast("list[Any]", content) if isinstance(content, list) else [content]
        others = [piece for piece in pieces if not isinstance(piece, _FILES)]
        content = others[0] if len(others) == 1 else others or ""
    yield "tool", "tool_result", part.tool_name, encoded(content)
    yield from (_sent_file("tool", file) for file in files if isinstance(file, _FILES))


def _sent_file(role: ItemRole, file: ai.BinaryContent | ai.FileUrl) -> Item:
    """The item describes the file, and does not hold it."""
    if isinstance(file, ai.BinaryContent):
        return role, "file", file.identifier, encoded({"media_type": file.media_type, "size": len(file.data)})
    return role, "file", type(file).__name__, encoded({"url": file.url})
