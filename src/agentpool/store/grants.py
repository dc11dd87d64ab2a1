"""A session's grants: each "allow for this session" answer, which spares later calls their approval."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import asdict, dataclass
from datetime import datetime

from sqlalchemy import Connection, select, text

from agentpool.errors import NotFound
from agentpool.ids import stable_id
from agentpool.interrupts import Interrupt, parse_grant
from agentpool.records import Page, Session
from agentpool.requests import Caller
from agentpool.store import audit, interrupts, schema, sessions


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


@dataclass(frozen=True, slots=True, kw_only=True)
class SessionGrant(Grant):
    """A grant, with its session and that session's user."""

    session_id: str
    session_title: str | None
    user: str


def add(connection: Connection, caller: Caller, session_id: str, approvals: Collection[Interrupt]) -> None:
    """Give a session the grants of these approvals."""
    session = sessions.by_id(connection, session_id)
    assert session is not None
    added = {asked.grant: asked for asked in approvals if asked.grant and asked.grant not in session.grants}
    sessions.update(connection, session.id, grants=tuple(sorted({*session.grants, *added})))
    for key, approval in added.items():
        _audit(connection, "grant.created", caller, session.id, _describe(key, approval))


def of_session(connection: Connection, caller: Caller, name: str) -> list[Grant]:
    return list(_by_key(connection, sessions.get(connection, caller, name)).values())


def recent(connection: Connection, caller: Caller, *, after: str | None, limit: int) -> Page[SessionGrant]:
    """The grants of a page of the sessions that have any, the most recently used first."""
    table = schema.sessions
    ids = connection.scalars(select(table.c.id).where(table.c.workspace == caller.workspace, text(schema.HAS_GRANTS)))
    page = sessions.recent(connection, caller, node=None, cwd=None, after=after, limit=limit, among=ids.all())
    found = [
        SessionGrant(**asdict(grant), session_id=session.id, session_title=session.title, user=session.user)
        for session in page.items
        for grant in _by_key(connection, session).values()
    ]
    return Page(found, page.next)


def revoke(connection: Connection, caller: Caller, name: str, grant_id: str) -> None:
    session = sessions.get(connection, caller, name)
    session_id, grants = session.id, _by_key(connection, session)
    if not (revoked := next((grant for grant in grants.values() if grant.id == grant_id), None)):
        raise NotFound(f"The session has no grant {grant_id!r}.")
    sessions.update(connection, session_id, grants=tuple(key for key in grants if grants[key] is not revoked))
    _audit(connection, "grant.revoked", caller, session_id, revoked)


def _by_key(connection: Connection, session: Session) -> dict[str, Grant]:
    """A session's grants, by their stored form."""
    given = interrupts.granting(connection, session.id, session.grants) if session.grants else {}
    return {key: _describe(key, given.get(key)) for key in session.grants}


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
