"""The model's list of things to do. It lives in the transcript, as the arguments of the last call that set it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, ValidationError
from pydantic_ai import RunContext, Tool

from agentpool.events import PlanEntry, PlanUpdated
from agentpool.messages import Message, well_formed
from agentpool.nodes.calls import ToolExecutor


class TodoItem(BaseModel):
    content: str
    status: Literal["pending", "in_progress", "completed"] = "pending"


class _Arguments(BaseModel):
    todos: list[TodoItem]


def plan_tool() -> Tool[Any]:
    async def todowrite(ctx: RunContext[ToolExecutor], todos: list[TodoItem]) -> str:
        """Show the user your plan for work that takes several steps. Call it again whenever a step's status changes.

        Args:
            todos: The whole plan, which replaces the last.
        """
        ctx.deps.turn.emit(PlanUpdated(ctx.deps.session_id, _entries(todos)))
        return f"The plan is updated: {sum(todo.status == 'completed' for todo in todos)} of {len(todos)} steps done."

    return Tool(todowrite, sequential=True, metadata={"idempotent": True, "kind": "plan"})


def plan_in(messages: Iterable[Message]) -> tuple[PlanEntry, ...]:
    """The plan as it stands after these messages, which is empty if there is none."""
    messages = list(messages)
    done = {result.call_id for message in messages for result in message.results if result.outcome == "success"}
    for call in reversed([call for message in messages for call in message.calls]):
        if call.kind == "plan" and call.id in done:
            try:
                return _entries(_Arguments.model_validate(call.arguments).todos)
            except ValidationError:  # a user's own tool of this kind
                continue
    return ()


def _entries(todos: Iterable[TodoItem]) -> tuple[PlanEntry, ...]:
    return tuple(PlanEntry(well_formed(todo.content), todo.status) for todo in todos)
