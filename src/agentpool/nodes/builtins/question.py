"""Asking the user. The run waits as it does for an approval, holding no task, and so outlives a restart."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel, Field
from pydantic_ai import RunContext, Tool
from pydantic_ai.exceptions import ToolFailed

from agentpool.messages import as_json, as_text
from agentpool.nodes.calls import ToolExecutor
from agentpool.nodes.turn import Suspended


class QuestionOption(BaseModel):
    label: str
    description: str = ""


def question_tool() -> Tool[Any]:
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
        call = replace(ctx.deps.running, arguments=arguments)
        answer = ctx.deps.turn.ask(f"{call.id}.question", arguments["question"], kind="question", call=call)
        if answer is None:
            raise Suspended
        if not answer.approved:
            raise ToolFailed(f"The question was dismissed without an answer. {answer.note or ''}".strip())
        return f"The user answered: {as_text(answer.value)}"

    return Tool(question, metadata={"idempotent": True, "kind": "question"})
