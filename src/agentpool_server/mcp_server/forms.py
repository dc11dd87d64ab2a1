"""An approval or a question, as a form for the client's user."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mcp_types import ElicitRequestFormParams, ElicitResult, InputResponse

from agentpool.interrupts import Answer, Interrupt
from agentpool_server.narration import describe
from agentpool_server.replies import labels_of, read_reply

_DECISIONS = ["approve", "approve_for_session", "reject"]
_DECISION_SCHEMA = {
    "type": "object",
    "properties": {
        "decision": {
            "type": "string",
            "title": "Decision",
            "description": "approve_for_session also allows this tool for the rest of the session.",
            "enum": _DECISIONS,
        },
        "reason": {"type": "string", "title": "Reason", "description": "If you reject, the agent is told this."},
    },
    "required": ["decision"],
}


def form_for(asked: Interrupt) -> ElicitRequestFormParams:
    schema = _reply_schema(asked) if asked.kind == "question" else _DECISION_SCHEMA
    return ElicitRequestFormParams(mode="form", message=describe(asked), requested_schema=schema)


def answer_in(reply: InputResponse, asked: Interrupt) -> Answer | None:
    """None if the form was cancelled, or came back without an answer."""
    if not isinstance(reply, ElicitResult) or reply.action == "cancel":
        return None
    content = reply.content or {}
    if asked.kind == "question":
        return Answer(approved=False) if reply.action == "decline" else _reply_in(content, asked)
    decision = "reject" if reply.action == "decline" else content.get("decision")
    if decision not in _DECISIONS:
        return None
    note = _text(content, "reason") or None
    return Answer(approved=decision != "reject", for_session=decision == "approve_for_session", note=note)


def _reply_schema(question: Interrupt) -> dict[str, Any]:
    """Several options are chosen by their numbers, since older clients cannot show a list to tick."""
    answer = {"type": "string", "title": "Answer"}
    labels = labels_of(question)
    if labels and not question.arguments.get("multiple"):
        choice = {"type": "string", "title": "Choice", "enum": labels}
        return {"type": "object", "properties": {"choice": choice, "answer": {**answer, "title": "Or in your words"}}}
    hint = {"description": "The numbers of your choices, or your own words."} if labels else {}
    return {"type": "object", "properties": {"answer": {**answer, **hint}}, "required": ["answer"]}


def _reply_in(content: Mapping[str, object], question: Interrupt) -> Answer | None:
    choice, words = _text(content, "choice"), _text(content, "answer")
    if choice:
        return Answer(approved=True, value=[choice, words] if words else choice)
    return read_reply(question, words) if words else None


def _text(content: Mapping[str, object], field: str) -> str:
    return "" if (value := content.get(field)) is None else str(value).strip()
