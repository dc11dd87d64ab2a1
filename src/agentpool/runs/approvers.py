"""Who may answer an interrupt that they can see."""

from __future__ import annotations

from agentpool.interrupts import Interrupt
from agentpool.requests import Caller


def objection_to(caller: Caller, asked: Interrupt) -> str | None:
    """Why this is not the caller's to answer, or None if it is. A client that asks a person checks this first."""
    if asked.kind == "question":
        return None
    if asked.approver_role and asked.approver_role not in caller.roles:
        return f"The {asked.kind} {asked.id} waits for someone with the role {asked.approver_role!r}."
    if not caller.can_approve:
        return f"The {asked.kind} {asked.id} waits for someone who may approve; this credential may not."
    return None
