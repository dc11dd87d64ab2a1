"""What a function that is an agent gets beside its prompt."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from agentpool.ids import new_id
from agentpool.interrupts import Answer, InterruptKind
from agentpool.messages import ToolCall, as_json
from agentpool.nodes.homes import AgentFolder
from agentpool.nodes.turn import Turn


class FunctionPaused(BaseException):
    """Stops a function at a question that has no answer yet. Its own `except Exception` does not catch this."""


@dataclass(frozen=True, slots=True)
class ApprovalDecision:
    """True if the action was approved."""

    approved: bool
    arguments: dict[str, Any]
    """What to act on: whoever approved may have edited them."""
    reason: str | None = None

    def __bool__(self) -> bool:
        return self.approved


class FunctionContext:
    """`approve` and `ask` stop the function until someone answers. It is then called again, from the top."""

    def __init__(self, turn: Turn, agent_folder: AgentFolder) -> None:
        self.caller = turn.run.caller
        self.session_id = turn.session_id
        self.run_id = turn.run_id
        self.shared_deps: Any = turn.run.host.shared_deps
        self.files = turn.input.files
        self.history = tuple(turn.conversation())
        """What was said before this prompt, oldest first. Each message has a `role` and a `text`."""
        self.prompts = agent_folder.prompts
        self.config: Any = agent_folder.config
        self.asked: list[str] = []
        """The keys of the questions that this call has come to."""
        self.unanswered: dict[str, ToolCall | None] = {}
        """Those that stopped it, each with the action that it is about."""
        self._turn = turn

    def approve(self, action: str, arguments: Mapping[str, Any] | None = None) -> ApprovalDecision:
        """Ask for leave to do something. Clients show it as a call to a tool with this name."""
        given = dict(arguments or {})
        call = ToolCall(new_id("call"), action, as_json(given))
        answer = self._answer(f"{self._turn.node.name} wants to run {action}.", "approval", call)
        return ApprovalDecision(answer.approved, given if answer.arguments is None else answer.arguments, answer.note)

    def ask(self, question: str) -> Any:
        """The reply to a question, or None if it was declined."""
        answer = self._answer(as_json(question), "question", None)
        return answer.value if answer.approved else None

    def _answer(self, message: str, kind: InterruptKind, call: ToolCall | None) -> Answer:
        # The key holds what is asked, so that a replay which asks something else cannot use this answer.
        asked = json.dumps([message, call and call.arguments], sort_keys=True)
        key = f"{len(self.asked)}.{hashlib.sha256(asked.encode()).hexdigest()[:16]}"
        self.asked.append(key)
        if answer := self._turn.ask(key, message, kind=kind, call=call):
            return answer
        self.unanswered[key] = call
        raise FunctionPaused
