"""A case's input that is a list of chat messages, as in OpenAI's evals."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self, cast

from agentpool.messages import Message, Text, parsed, well_formed


@dataclass(frozen=True, slots=True)
class CaseConversation:
    instructions: str | None
    messages: tuple[Message, ...]

    @classmethod
    def of(cls, value: Any) -> Self | None:
        """None for any other input. Raises `ValueError` for messages that cannot be sent."""
        value = parsed(value)
        items = cast("list[Any]", value) if isinstance(value, list) else []
        if not any(map(_is_message, items)):
            return None
        instructions: list[str] = []
        messages: list[Message] = []
        for number, item in enumerate(items, 1):
            role = item["role"] if _is_message(item) and not item.get("tool_calls") else None
            if role in ("system", "developer"):
                instructions.append(_text_of(item["content"], number))
            elif role in ("user", "assistant"):
                messages.append(Message(role, (Text(_text_of(item["content"], number)),)))
            else:
                raise ValueError(f"message {number} must be a text with the role system, developer, user or assistant")
        if not messages:  # some datasets put the whole task into a system message
            return cls(None, (Message.user(*instructions),))
        if messages[-1].role != "user":
            raise ValueError("the last message must be the user's; put the answer in expected_output")
        return cls("\n\n".join(instructions) or None, tuple(messages))


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and "role" in item and "content" in item


def _text_of(content: Any, number: int) -> str:
    texts: list[str] = []
    for part in cast("list[Any]", content) if isinstance(content, list) else [content]:
        match part:
            case str(text) | {"text": str(text)}:
                texts.append(well_formed(text))
            case _:
                raise ValueError(f"the content of message {number} must be text")
    return "\n\n".join(texts)
