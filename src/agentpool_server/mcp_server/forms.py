"""An approval, as a form for the client's user."""

from __future__ import annotations

from mcp_types import ElicitRequestFormParams, ElicitResult, InputResponse

from agentpool.interrupts import Answer, Interrupt
from agentpool_server.narration import describe

_DECISIONS = ["approve", "approve_for_session", "reject"]
_SCHEMA = {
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


def form_for(approval: Interrupt) -> ElicitRequestFormParams:
    return ElicitRequestFormParams(mode="form", message=describe(approval), requested_schema=_SCHEMA)


def answer_in(reply: InputResponse) -> Answer | None:
    """None if the form was dismissed, or came back without a decision."""
    if not isinstance(reply, ElicitResult) or reply.action == "cancel":
        return None
    content = reply.content or {}
    decision = "reject" if reply.action == "decline" else content.get("decision")
    if decision not in _DECISIONS:
        return None
    note = str(content.get("reason") or "").strip() or None
    return Answer(approved=decision != "reject", for_session=decision == "approve_for_session", note=note)
