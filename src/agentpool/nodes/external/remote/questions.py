"""What a remote agent waits for, as our approvals and questions. The journal keeps them across a restart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from pydantic import BaseModel, TypeAdapter, ValidationError

from agentpool.ids import new_id
from agentpool.interrupts import Answer
from agentpool.messages import ToolCall, ToolResult, as_json, as_text, well_formed
from agentpool.nodes.external.calls import NOT_IN_A_NAME, edit_call, record_call
from agentpool.nodes.turn import Suspended, Turn

_OPEN = "questions"


class _Option(BaseModel):
    label: str
    description: str = ""


class _Choice(BaseModel):
    options: tuple[_Option, ...] = ()
    multiple: bool = False


@dataclass(frozen=True, slots=True)
class RemoteQuestion:
    id: str | None
    """The remote's, if it gave one."""
    kind: Literal["approval", "question"]
    message: str
    call: ToolCall
    made_up: bool = True
    """The remote has told of no such call, and will give no result. Clients expect one behind every interrupt."""
    schema: dict[str, Any] | None = None
    """Of the answer that the remote expects."""

    @classmethod
    def approval(cls, id: str, message: str, tool: str | None, arguments: dict[str, Any] | None) -> Self:
        call = new_call(tool, arguments or {}) if tool else new_call("confirm", {"message": message})
        return cls(id, "approval", well_formed(message), call)

    @classmethod
    def question(cls, id: str | None, message: str, choice: object = None) -> Self:
        try:
            offered = _Choice.model_validate(choice or {})
        except ValidationError:
            offered = _Choice()
        call = new_call("question", {"question": message, **offered.model_dump()})
        return cls(id, "question", well_formed(message), replace(call, kind="question"))


_QUESTIONS = TypeAdapter(list[RemoteQuestion])


def new_call(name: str, arguments: dict[str, Any]) -> ToolCall:
    return ToolCall(new_id("call"), NOT_IN_A_NAME.sub("_", name)[:64] or "tool", as_json(arguments))


def pose(turn: Turn, questions: Sequence[RemoteQuestion]) -> None:
    for question in questions:
        if question.made_up:
            record_call(turn.transcript, question.call)
    turn.remember(_OPEN, questions)


def answers_in(turn: Turn) -> list[tuple[RemoteQuestion, Answer]]:
    """The questions that were last posed in this turn, with their answers.

    Raises:
        Suspended: Not all are answered yet.
    """
    questions = _QUESTIONS.validate_python(turn.recall(_OPEN) or [])
    asked = [(q, turn.ask(f"{q.call.id}.{q.id}", q.message, kind=q.kind, call=q.call)) for q in questions]
    answered = [(question, answer) for question, answer in asked if answer]
    if len(answered) < len(asked):
        raise Suspended
    return answered


def is_edit(question: RemoteQuestion, answer: Answer) -> bool:
    return question.kind == "approval" and answer.approved and answer.arguments not in (None, question.call.arguments)


def settle(turn: Turn, question: RemoteQuestion, answer: Answer) -> None:
    """Bring the transcript up to date with an answer that is about to be sent."""
    call = question.call
    if is_edit(question, answer):
        edit_call(turn.transcript, call.id, answer.arguments or {})
    if question.made_up:
        outcome = "success" if answer.approved else "rejected"
        turn.transcript.add_result(ToolResult(call.id, call.name, in_words(question, answer), outcome))


def in_words(question: RemoteQuestion, answer: Answer) -> str:
    if question.kind == "approval":
        return "Approved." if answer.approved else answer.refusal
    if answer.approved:
        return as_text(answer.value)
    return f"The question was dismissed without an answer. {answer.note or ''}".strip()
