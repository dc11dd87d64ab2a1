"""Our messages as AG-UI's. A message has the same id whether it is streamed or reloaded."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ag_ui import core as ag

from agentpool.messages import File, Message, Reasoning, Text, ToolResult, as_text
from agentpool_server.agui_server.content import write_content


def reasoning_id(message_id: str) -> str:
    """In AG-UI, reasoning is a message of its own."""
    return f"{message_id}-reasoning"


def write_call(call_id: str, name: str, arguments: dict[str, Any]) -> ag.ToolCall:
    return ag.ToolCall(id=call_id, function=ag.FunctionCall(name=name, arguments=as_text(arguments)))


def write_result(message_id: str, result: ToolResult, subagent: str | None) -> ag.ToolMessage:
    return ag.ToolMessage(
        id=message_id,
        tool_call_id=result.call_id,
        content=write_content([Text(as_text(result.content)), *result.files]),
        subagent_run_id=subagent,
        metadata=None if result.outcome == "success" else {"outcome": result.outcome},
    )


def write_message(message: Message, subagent: str | None) -> Iterator[ag.Message]:
    if message.role == "user":
        content = write_content([part for part in message.parts if isinstance(part, Text | File)])
        yield ag.UserMessage(id=message.id, content=content)
    elif message.role == "assistant":
        if reasoning := "".join(part.text for part in message.parts if isinstance(part, Reasoning)):
            yield ag.ReasoningMessage(id=reasoning_id(message.id), content=reasoning, subagent_run_id=subagent)
        if message.text or message.calls:
            yield ag.AssistantMessage(
                id=message.id,
                content=message.text or None,
                tool_calls=[write_call(call.id, call.name, call.arguments) for call in message.calls] or None,
                subagent_run_id=subagent,
                metadata=None if message.status == "complete" else {"status": message.status},
            )
    for index, result in enumerate(message.results):
        yield write_result(f"{message.id}-{index}" if index else message.id, result, subagent)
