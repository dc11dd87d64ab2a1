"""A session's grants: the answers of "allow for this session", which its later calls do not ask about again."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import Connection

from agentpool.errors import NotFound
from agentpool.ids import stable_id
from agentpool.interrupts import Interrupt, parse_grant
from agentpool.requests import Caller
from agentpool.store import audit, interrupts, sessions


@dataclass(frozen=True, slots=True, kw_only=True)
class Grant:
    """Lets an agent call a tool in one session without asking.

    `rule` is the condition of the one rule that it covers, if that has a condition. That and the fields after it come
    from the approval that gave the grant, and are null once the session's messages have been cleared.
    """

    id: str
    agent: str
    tool: str
    approver_role: str | None
    rule: str | None
    approval_id: str | None
    granted_by: str | None
    granted_at: datetime | None


def add(connection: Connection, caller: Caller, session_id: str, approvals: Collection[Interrupt]) -> None:
    """Give a session the grants of these approvals."""
    session = sessions.by_id(connection, session_id)
    assert session is not None
    added = {asked.grant: asked for asked in approvals if asked.grant and asked.grant not in session.grants}
    sessions.update(connection, session.id, grants=tuple(sorted({*session.grants, *added})))
    for key, approval in added.items():
        _audit(connection, "grant.created", caller, session.id, _describe(key, approval))


def of_session(connection: Connection, caller: Caller, name: str) -> list[Grant]:
    return list(_by_key(connection, caller, name)[1].values())


def revoke(connection: Connection, caller: Caller, name: str, grant_id: str) -> None:
    session_id, grants = _by_key(connection, caller, name)
    if not (revoked := next((grant for grant in grants.values() if grant.id == grant_id), None)):
        raise NotFound(f"The session has no grant {grant_id!r}.")
    sessions.update(connection, session_id, grants=tuple(key for key in grants if grants[key] is not revoked))
    _audit(connection, "grant.revoked", caller, session_id, revoked)


def _by_key(connection: Connection, caller: Caller, name: str) -> tuple[str, dict[str, Grant]]:
    """The session's id, and its grants by their stored form."""
    session = sessions.get(connection, caller, name)
    given = interrupts.granting(connection, session.id, session.grants) if session.grants else {}
    return session.id, {key: _describe(key, given.get(key)) for key in session.grants}


def _describe(key: str, approval: Interrupt | None) -> Grant:
    agent, tool, role = parse_grant(key)
    return Grant(
        id=f"grant_{stable_id(key)[:16]}",
        agent=agent,
        tool=tool,
        approver_role=role,
        rule=approval and approval.rule,
        approval_id=approval and approval.id,
        granted_by=approval and approval.answered_by,
        granted_at=approval and approval.answered_at,
    )


def _audit(connection: Connection, action: str, caller: Caller, session_id: str, grant: Grant) -> None:
    details = {name: getattr(grant, name) for name in ("agent", "tool", "approver_role", "rule", "approval_id")}
    details["session_id"] = session_id
    audit.record_in_session(connection, action, caller, grant.id, session_id, details=details)
