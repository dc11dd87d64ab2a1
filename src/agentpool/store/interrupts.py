"""The interrupts table: the approvals, questions and breakpoints that runs wait on."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache, partial
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, bindparam, select, text

from agentpool.errors import NotFound
from agentpool.interrupts import Interrupt, InterruptKind, StatusFilter
from agentpool.messages import now
from agentpool.records import Page
from agentpool.requests import Caller
from agentpool.store import audit, channel_tasks, locks, outbox
from agentpool.store.schema import interrupts, runs, sessions
from agentpool.store.sessions import visible_to
from agentpool.store.statements import PreparedStatement, RowMapper, fetch_page, filters_on

_INTERRUPTS = RowMapper(Interrupt, interrupts)
_WITH_OWNER = _INTERRUPTS.select.join(sessions, sessions.c.id == interrupts.c.session_id)
_OPEN = text("interrupts.status = 'open'")  # a literal, or SQLite would not use the partial index
_OVERDUE = PreparedStatement(select(interrupts.c.run_id).where(_OPEN, interrupts.c.expires_at <= bindparam("now")))


def insert(connection: Connection, raised: Collection[Interrupt]) -> None:
    if rows := [_INTERRUPTS.to_row(interrupt) for interrupt in raised]:
        connection.execute(interrupts.insert(), rows)
    requester = cache(partial(_caller_of_run, connection))
    for asked in (each for each in raised if each.kind == "approval"):
        _audit(connection, asked, "requested", requester(asked.run_id) or asked.requested_by)


def close(connection: Connection, closed: Interrupt, by: Caller | None) -> None:
    statement = interrupts.update().where(interrupts.c.id == closed.id)
    ending = {name: getattr(closed, name) for name in ("status", "answer", "answered_by", "answered_at")}
    connection.execute(statement.values(**ending))
    outbox.release(connection, closed.run_id, closed.subject)
    channel_tasks.release(connection, closed.run_id, closed.id)
    if closed.kind == "approval":
        _audit(connection, closed, closed.status, by)


def get(connection: Connection, caller: Caller, interrupt_id: str) -> Interrupt:
    locks.lock_session_of(connection, interrupts, interrupt_id)
    query = _WITH_OWNER.where(interrupts.c.id == interrupt_id, _visible_to(caller))
    if interrupt_id.isprintable() and (row := connection.execute(query).mappings().first()):
        return _INTERRUPTS.from_row(row)
    raise NotFound(f"There is no approval or question {interrupt_id!r}.")


def with_workspace(connection: Connection, interrupt_id: str) -> tuple[Interrupt, str] | None:
    """An interrupt and its workspace, whoever may see it."""
    query = _WITH_OWNER.add_columns(sessions.c.workspace).where(interrupts.c.id == interrupt_id)
    row = connection.execute(query).mappings().first()
    return None if row is None else (_INTERRUPTS.from_row(row), row["workspace"])


def granting(connection: Connection, session_id: str, grants: Collection[str]) -> dict[str | None, Interrupt]:
    """For each of these grants, the last approval that gave it to the session."""
    query = _INTERRUPTS.select.where(interrupts.c.session_id == session_id, interrupts.c.grant.in_(grants))
    found = _INTERRUPTS.all(connection, query.order_by(interrupts.c.number))
    return {
        asked.grant: asked for asked in found if asked.answer and asked.answer.approved and asked.answer.for_session
    }


def of_run(connection: Connection, run_id: str) -> list[Interrupt]:
    query = _INTERRUPTS.select.where(interrupts.c.run_id == run_id).order_by(interrupts.c.number)
    return _INTERRUPTS.all(connection, query)


def open_in_run(connection: Connection, run_id: str) -> tuple[Interrupt, ...]:
    return tuple(interrupt for interrupt in of_run(connection, run_id) if interrupt.status == "open")


def open_by_node(connection: Connection, node: str) -> list[Interrupt]:
    return _INTERRUPTS.where(connection, _OPEN, interrupts.c.node == node)


def open_sign_ins(connection: Connection, owner: Caller) -> list[Interrupt]:
    own = sessions.c.workspace == owner.workspace, interrupts.c.requested_by == owner.user
    query = _WITH_OWNER.where(_OPEN, interrupts.c.kind == "sign_in", *own)
    return _INTERRUPTS.all(connection, query)


def list_open(
    connection: Connection,
    caller: Caller,
    *,
    kind: InterruptKind | None,
    session_id: str | None,
    after: str | None,
    limit: int,
) -> Page[Interrupt]:
    """A page of the open, unexpired interrupts that the caller may see, oldest first."""
    query = _filtered(caller, kind, session_id).where(_OPEN, interrupts.c.expires_at > now())
    return fetch_page(connection, query, interrupts.c.number, _INTERRUPTS.from_row, after=after, limit=limit)


def recent(
    connection: Connection,
    caller: Caller,
    status: StatusFilter,
    *,
    kind: InterruptKind | None,
    tool: str | None,
    session_id: str | None,
    after: str | None,
    limit: int,
) -> Page[Interrupt]:
    """A page of the interrupts with this status that the caller may see, newest first."""
    query = _filtered(caller, kind, session_id).where(*filters_on(interrupts, tool=tool))
    if status == "open":
        query = query.where(_OPEN)
    elif status != "all":
        query = query.where(interrupts.c.status != "open" if status == "closed" else interrupts.c.status == status)
    return fetch_page(
        connection, query, interrupts.c.number, _INTERRUPTS.from_row, after=after, limit=limit, newest_first=True
    )


def overdue_runs(connection: Connection) -> set[str]:
    """The ids of the runs that wait on an expired interrupt."""
    return {row["run_id"] for row in _OVERDUE.fetch(connection, now=now())}


def _caller_of_run(connection: Connection, run_id: str) -> Caller | None:
    """None once the run has ended."""
    request = connection.scalar(select(runs.c.request).where(runs.c.id == run_id))
    return request and request.caller


def _audit(connection: Connection, asked: Interrupt, event: str, actor: Caller | str | None) -> None:
    """Record what happened to an approval. Questions and breakpoints release no tool, and get no entry."""
    details = {"agent": asked.node, "tool": asked.tool, "role": asked.approver_role}
    details |= {"session_id": asked.session_id, "run_id": asked.run_id}
    content, answer = {"arguments": asked.arguments}, asked.answer
    if answer and answer.arguments is not None:
        content = {"arguments": answer.arguments, "requested_arguments": asked.arguments}
    parts = {"details": details, "content": content, "note": answer.note if answer else None}
    audit.record_in_session(connection, f"approval.{event}", actor, asked.id, asked.session_id, **parts)


def _filtered(caller: Caller, kind: InterruptKind | None, session_id: str | None) -> Select[*tuple[Any, ...]]:
    return _WITH_OWNER.where(_visible_to(caller), *filters_on(interrupts, kind=kind, session_id=session_id))


def _visible_to(caller: Caller) -> ColumnElement[bool]:
    """Besides the session's owner and admins, everyone in the workspace who has the approver's role."""
    for_role = (sessions.c.workspace == caller.workspace) & interrupts.c.approver_role.in_(caller.roles)
    return visible_to(caller) | for_role
