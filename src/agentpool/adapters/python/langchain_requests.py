"""Converts a LangChain model's request into pydantic-ai's form, in which the pool records all requests."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, SystemMessage, ToolMessage
from pydantic_ai import messages as ai
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.tools import ToolDefinition


def read_reasoning(message: AIMessage) -> str:
    return "".join(block.get("reasoning", "") for block in message.content_blocks if block["type"] == "reasoning")


def sent_messages(messages: Sequence[BaseMessage]) -> Iterator[ai.ModelMessage]:
    tool_names: dict[str | None, str] = {}
    for message in messages:
        match message:
            case AIMessage():
                tool_names |= {call["id"]: call["name"] for call in message.tool_calls}
                yield response_of(message)
            case ToolMessage():
                name = message.name or tool_names.get(message.tool_call_id, "")
                yield ai.ModelRequest([ai.ToolReturnPart(name, str(message.text))])
            case SystemMessage():
                yield ai.ModelRequest([ai.SystemPromptPart(str(message.text))])
            case _:
                yield ai.ModelRequest([ai.UserPromptPart(list(map(_block_text, message.content_blocks)))])


def response_of(message: AIMessage) -> ai.ModelResponse:
    reasoning, text = read_reasoning(message), str(message.text)
    calls = [ai.ToolCallPart(call["name"], call["args"]) for call in message.tool_calls]
    return ai.ModelResponse(
        [*([ai.ThinkingPart(reasoning)] if reasoning else []), *([ai.TextPart(text)] if text else []), *calls]
    )


def sent_settings(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that every LangChain model reports. The others differ by provider, and may hold a credential."""
    names = ("temperature", "max_tokens", "stop")
    return {name: value for name in names if (value := metadata.get(f"ls_{name}")) is not None}


def offered_tools(invocation: Mapping[str, Any]) -> ModelRequestParameters:
    tools: Sequence[Any] = invocation.get("tools") or ()
    return ModelRequestParameters(function_tools=list(map(_tool_definition, tools)))


def _tool_definition(tool: Any) -> ToolDefinition:
    """Each model reports its tools in its provider's format."""
    fields: dict[str, Any] = {}
    match tool:
        case {"function": {**fields}} | {**fields}:
            name = fields.get("name") or fields.get("type")
        case _:
            name = getattr(tool, "name", None)
    schema: dict[str, Any] = fields.get("parameters") or fields.get("input_schema") or {}
    return ToolDefinition(
        name=str(name or "tool"), description=fields.get("description"), parameters_json_schema=schema
    )


def _block_text(block: Mapping[str, Any]) -> str:
    """A file is only named, as in the record of any other request."""
    return block["text"] if block["type"] == "text" else f"[{block.get('mime_type') or block['type']}]"
