"""An action that code, not a model, asks leave for. Clients expect every approval to be about a tool call."""

from __future__ import annotations

from agentpool.interrupts import Answer
from agentpool.messages import ToolCall, ToolResult
from agentpool.nodes.turn import Turn


def show(turn: Turn, call: ToolCall) -> None:
    turn.transcript.finish_message()
    if message := turn.transcript.finish_message([call]):
        turn.transcript.announce(message, call)


def is_shown(turn: Turn, call: ToolCall) -> bool:
    return any(call.id == shown.id for message in turn.transcript.own for shown in message.calls)


def settle(turn: Turn, call: ToolCall, answer: Answer) -> None:
    """Give a call that was shown its answer as its result."""
    if is_shown(turn, call):
        content, outcome = ("Approved.", "success") if answer.approved else (answer.refusal, "rejected")
        turn.transcript.add_result(ToolResult(call.id, call.name, content, outcome))
