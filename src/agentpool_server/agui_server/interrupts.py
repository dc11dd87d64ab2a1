"""Interrupts as a client is shown them, and the answers in its `resume`."""

from __future__ import annotations

from typing import Any

from ag_ui import core as ag
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from agentpool.errors import InvalidRequest
from agentpool.interrupts import Answer, Interrupt
from agentpool.messages import as_json
from agentpool_server.web import invalid_body

_REASONS = {"approval": "tool_call", "question": "input_required", "breakpoint": "confirmation"}


class ApprovalPayload(BaseModel):
    """Whether to go on."""

    model_config = ConfigDict(strict=True)

    approved: bool
    edited_args: dict[str, Any] | None = Field(None, alias="editedArgs", description="Replaces all the arguments.")
    reason: str | None = Field(None, description="Shown to the model after a rejection.")
    for_session: bool = Field(False, alias="forSession", description="Do not ask about this tool again in this thread.")


class QuestionPayload(BaseModel):
    """The answer to a question."""

    model_config = ConfigDict(strict=True)

    value: str | list[str] = Field(description="An option's label or the user's own words, or a list of them.")


_DECISION_SCHEMA = ApprovalPayload.model_json_schema()
_REPLY_SCHEMA = QuestionPayload.model_json_schema()


def write_interrupt(interrupt: Interrupt) -> ag.Interrupt:
    details = {"agent": interrupt.node, "tool": interrupt.tool, "arguments": interrupt.arguments}
    return ag.Interrupt(
        id=interrupt.id,
        reason=_REASONS[interrupt.kind],
        message=interrupt.message,
        tool_call_id=interrupt.call_id,
        response_schema=_REPLY_SCHEMA if interrupt.kind == "question" else _DECISION_SCHEMA,
        expires_at=interrupt.expires_at.isoformat(timespec="milliseconds"),
        subagent_run_id=None if interrupt.asking_session_id == interrupt.session_id else interrupt.asking_session_id,
        metadata={name: value for name, value in details.items() if value is not None},
    )


def read_answer(entry: ag.ResumeEntry, asked: Interrupt) -> Answer:
    """Raises `InvalidRequest` for a payload that says nothing clearly."""
    if entry.status == "cancelled":
        return Answer(approved=False)
    if asked.kind == "question":
        return _read_reply(as_json(entry.payload), asked)
    try:
        decision = ApprovalPayload.model_validate(as_json(entry.payload))
    except ValidationError as error:
        wanted = f'resume: The {asked.kind} {asked.id} needs a payload like {{"approved": true}}, and is still open.'
        problem = invalid_body(error)
        raise InvalidRequest(f"{wanted} {problem}" if problem.field else wanted) from None
    return Answer(
        approved=decision.approved,
        arguments=decision.edited_args if decision.approved else None,
        note=decision.reason,
        for_session=decision.for_session,
    )


def _read_reply(payload: object, asked: Interrupt) -> Answer:
    match payload:
        case {"approved": False}:
            return Answer(approved=False)
        case _ if isinstance(as_json(payload), str | list):
            payload = {"value": payload}
        case _:
            pass
    try:
        return Answer(approved=True, value=QuestionPayload.model_validate(payload).value)
    except ValidationError:
        wanted = f'resume: The question {asked.id} needs a payload like {{"value": "the reply"}}, and is still open.'
        raise InvalidRequest(wanted) from None
