"""The tools with which a model addresses the user: `todowrite` shows a plan, and `question` asks for an answer."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError
from pydantic_ai import RunContext, Tool
from pydantic_ai.exceptions import ToolFailed

from agentpool.agents.tool_executor import ToolExecutor
from agentpool.events import PlanEntry, PlanUpdated
from agentpool.messages import Message, as_json, as_text
from agentpool.nodes.turn import Suspended


class TodoItem(BaseModel):
    content: str
    status: Literal["pending", "in_progress", "completed"] = "pending"


class _PlanArguments(BaseModel):
    todos: list[TodoItem]


def plan_tool() -> Tool[Any]:
    async def todowrite(ctx: RunContext[ToolExecutor], todos: list[TodoItem]) -> str:
        """Show the user your plan for work that takes several steps. Call it again whenever a step's status changes.

        Args:
            todos: The whole plan, which replaces the last.
        """
        ctx.deps.turn.emit(PlanUpdated(ctx.deps.session_id, _plan_entries(todos)))
        return f"The plan is updated: {sum(todo.status == 'completed' for todo in todos)} of {len(todos)} steps done."

    return Tool(todowrite, sequential=True, metadata={"idempotent": True, "kind": "plan"})


def latest_plan(messages: Iterable[Message]) -> tuple[PlanEntry, ...]:
    """The arguments of the last successful `todowrite` in these messages. Empty if there is none."""
    messages = list(messages)
    done = {result.call_id for message in messages for result in message.results if result.outcome == "success"}
    for call in reversed([call for message in messages for call in message.calls]):
        if call.kind == "plan" and call.id in done:
            try:
                return _plan_entries(_PlanArguments.model_validate(call.arguments).todos)
            except ValidationError:  # a user's own tool of this kind
                continue
    return ()


def _plan_entries(todos: Iterable[TodoItem]) -> tuple[PlanEntry, ...]:
    return tuple(PlanEntry(todo.content, todo.status) for todo in todos)


class QuestionOption(BaseModel):
    label: str
    description: str = ""


def question_tool() -> Tool[Any]:
    """The run waits for the answer as it does for an approval, so the question survives a restart."""

    async def question(
        ctx: RunContext[ToolExecutor],
        question: Annotated[str, Field(min_length=1)],
        options: tuple[QuestionOption, ...] = (),
        multiple: bool = False,
    ) -> str:
        """Ask the user something that you need to know before you go on, and wait for the answer.

        Args:
            question: One question.
            options: Answers to choose from. The user may also give another.
            multiple: Whether the user may choose several.
        """
        arguments = as_json({"question": question, "options": options, "multiple": multiple})
        call = replace(ctx.deps.current_call, arguments=arguments)
        answer = ctx.deps.turn.ask(f"{call.id}.question", arguments["question"], kind="question", call=call)
        if answer is None:
            raise Suspended
        if not answer.approved:
            raise ToolFailed(f"The question was dismissed without an answer. {answer.note or ''}".strip())
        return f"The user answered: {as_text(answer.value)}"

    return Tool(question, metadata={"idempotent": True, "kind": "question"})
