"""The audit log: who did what. Each entry is written in the transaction of its act, and outlives what it names."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Literal

from sqlalchemy import ColumnElement, Connection, RowMapping, exists, select

from agentpool.errors import Forbidden
from agentpool.messages import as_json, now
from agentpool.records import Page, Session
from agentpool.requests import Caller
from agentpool.store import locks
from agentpool.store.database import Database, announce
from agentpool.store.schema import audit, matching, sessions
from agentpool.store.statements import fetch_page, filters_on

ENTRIES_PER_PRUNE = 2000
READ_INTERVAL = timedelta(minutes=10)
"""An admin's further reads of a session within this time get no entry of their own."""

ReadAction = Literal["session.read", "session.listed"]


@dataclass(frozen=True, slots=True, kw_only=True)
class AuditEntry:
    """One act. `actor` is null for the daemon itself, and `workspace` for an act on the whole pool.

    `key_id` is that of the actor's API key, and `user` is the owner of the target.
    """

    at: datetime
    workspace: str | None
    actor: str | None
    key_id: str | None
    action: str
    target: str
    user: str | None
    details: dict[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class AuditQuery:
    """Filters for the log. A field that is None matches everything."""

    action: str | None = None
    """An action, or the part before its dot."""
    actor: str | None = None
    target: str | None = None
    user: str | None = None
    since: datetime | None = None
    until: datetime | None = None


def record(
    connection: Connection,
    action: str,
    actor: Caller | str | None,
    target: str,
    *,
    workspace: str | None = None,
    user: str | None = None,
    details: Mapping[str, Any] | None = None,
    content: Mapping[str, Any] | None = None,
    note: str | None = None,
) -> None:
    """Add an entry, inside the act's transaction.

    Args:
        actor: A `Caller` also supplies the workspace.
        user: The owner of the target.
        details: Ids and names, which stay as long as the entry does.
        content: What may hold the owner's text, such as a tool's arguments. Erasing the owner removes it.
        note: The actor's own words. Erasing the actor or the owner removes them.
    """
    who = {"actor": actor, "key_id": None, "workspace": workspace}
    if isinstance(actor, Caller):
        who = {"actor": actor.user, "key_id": actor.key_id, "workspace": actor.workspace}
    what = {"details": as_json(details or {}), "content": as_json(content) if content else None, "note": note}
    connection.execute(audit.insert(), {"at": now(), "action": action, "target": target, "user": user, **who, **what})


def record_in_session(
    connection: Connection, action: str, actor: Caller | str | None, target: str, session_id: str, **parts: Any
) -> None:
    """Like `record`, for a target that belongs to a session's owner."""
    owner = connection.execute(select(*sessions.c["workspace", "user"]).where(sessions.c.id == session_id)).one()
    record(connection, action, actor, target, workspace=owner.workspace, user=owner.user, **parts)


def record_fork(connection: Connection, caller: Caller, source: Session, fork: Session) -> None:
    """Record a copy of someone else's session. Erasing that user finds the copy by this entry."""
    if source.user != caller.user:
        record(connection, "session.forked", caller, fork.id, user=source.user, details={"source": source.id})


async def record_reads(database: Database, caller: Caller, *session_ids: str) -> None:
    """Record that an admin reads these sessions, except for their own. Await this before showing them."""
    await _record_access(database, caller, session_ids, "session.read")


async def record_listing(database: Database, caller: Caller, session_ids: Iterable[str]) -> None:
    """Like `record_reads`, for a list that shows a part of each session, such as a title or a prompt."""
    await _record_access(database, caller, session_ids, "session.listed")


def recent(
    connection: Connection, workspace: str | None, filters: AuditQuery, *, after: str | None, limit: int
) -> Page[AuditEntry]:
    """The newest entries first: those of one workspace and of the whole pool, or for None all."""
    query = select(*(column for column in audit.c if column is not audit.c.number)).where(*_conditions(filters))
    if workspace is not None:
        query = query.where((audit.c.workspace == workspace) | audit.c.workspace.is_(None))
    return fetch_page(connection, query, audit.c.number, _from_row, after=after, limit=limit, newest_first=True)


def prune(connection: Connection, before: datetime) -> int:
    """Delete a batch of old entries, and return how many."""
    old = select(audit.c.number).where(audit.c.at < before).limit(ENTRIES_PER_PRUNE).correlate(None)
    return connection.execute(audit.delete().where(audit.c.number.in_(old))).rowcount


class AuditLog:
    """Lets an admin read the entries of their workspace."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def recent(self, caller: Caller, query: AuditQuery, *, after: str | None, limit: int) -> Page[AuditEntry]:
        if not caller.is_admin:
            raise Forbidden("Only an admin may read the audit log.")
        return await self._database.read(recent, caller.workspace, query, after=after, limit=limit)


async def _record_access(database: Database, caller: Caller, session_ids: Iterable[str], action: ReadAction) -> None:
    if not caller.is_admin or not (ids := {*session_ids}):
        return

    def write(connection: Connection) -> None:
        locks.lock(connection, "reads", caller.workspace, caller.user)
        for session_id, owner in _unrecorded_reads(connection, caller, ids, action):
            record(connection, action, caller, session_id, user=owner)
        announce(connection, audit.name)  # a topic without followers, so that none is woken

    if await database.read(_unrecorded_reads, caller, ids, action):
        await database.write(write)


def _unrecorded_reads(
    connection: Connection, caller: Caller, session_ids: Collection[str], action: ReadAction
) -> list[tuple[str, str]]:
    """The id and owner of each session that is someone else's and has no recent entry."""
    same = audit.c.target == sessions.c.id, matching(audit, action=action, actor=caller.user)
    recorded = exists().where(*same, audit.c.at > now() - READ_INTERVAL)
    foreign = sessions.c.id.in_(session_ids), sessions.c.workspace == caller.workspace, sessions.c.user != caller.user
    return [
        (row.id, row.user) for row in connection.execute(select(*sessions.c["id", "user"]).where(*foreign, ~recorded))
    ]


def _conditions(filters: AuditQuery) -> list[ColumnElement[bool]]:
    conditions = filters_on(audit, actor=filters.actor, target=filters.target, user=filters.user)
    if (action := filters.action) is not None:
        conditions.append((audit.c.action == action) | audit.c.action.startswith(f"{action}.", autoescape=True))
    if filters.since is not None:
        conditions.append(audit.c.at >= filters.since)
    if filters.until is not None:
        conditions.append(audit.c.at < filters.until)
    return conditions


def _from_row(row: RowMapping) -> AuditEntry:
    details: dict[str, Any] = row["details"] | (row["content"] or {})
    if row["note"]:
        details["note"] = row["note"]
    names = ("at", "workspace", "actor", "key_id", "action", "target", "user")
    return AuditEntry(**{name: row[name] for name in names}, details=details)
