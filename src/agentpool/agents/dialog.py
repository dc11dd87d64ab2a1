"""Lets the tools of MCP servers put questions and sign-ins to a turn's user."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from agentpool.interrupts import Answer, InterruptKind
from agentpool.messages import ToolCall, as_json
from agentpool.nodes.node import Turn
from agentpool.nodes.turn import Suspended
from agentpool.requests import Caller


@dataclass(frozen=True, slots=True)
class TurnDialog:
    """Implements `tools.mcp_dialog.UserDialog`."""

    turn: Turn
    call: ToolCall | None
    notes: list[str]

    @property
    def caller(self) -> Caller:
        return self.turn.run.caller

    @property
    def call_id(self) -> str | None:
        return self.call and self.call.id

    def ask(self, key: str, kind: InterruptKind, arguments: dict[str, Any], interrupt_id: str | None = None) -> Answer:
        arguments = as_json({"options": [], "multiple": False} | arguments)
        call, message = self.call and replace(self.call, arguments=arguments), arguments["question"]
        answer = self.turn.ask(key, message, kind=kind, call=call, arguments=arguments, interrupt_id=interrupt_id)
        if answer is None:
            raise Suspended
        return answer

    def recall(self, key: str) -> Any:
        return self.turn.recall(key)

    def remember(self, key: str, value: Any) -> None:
        self.turn.remember(key, value)

    def tell_model(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
