"""The sessions table: lookups by owner, and the command line's lookups across workspaces."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, and_, bindparam, desc, exists, func, select, tuple_

from agentpool.errors import Conflict, InvalidRequest, NotFound
from agentpool.ids import new_id
from agentpool.messages import now
from agentpool.records import Page, Session
from agentpool.requests import Caller
from agentpool.store import locks
from agentpool.store.database import Database
from agentpool.store.locks import SessionLookup
from agentpool.store.schema import (
    EPOCH,
    MICROSECOND,
    files,
    interrupts,
    messages,
    notes,
    request_contents,
    runs,
    search_entries,
    sessions,
)
from agentpool.store.statements import PreparedStatement, Row, RowMapper, filters_on, is_among, make_page, parse_marker

MAX_ALIAS = 256
SESSIONS_PER_PRUNE = 100

_SESSIONS = RowMapper(Session, sessions)
_INSERT = PreparedStatement(sessions.insert())
_UPDATE = PreparedStatement(sessions.update().where(sessions.c.id == bindparam("session")))
_BY_ID = SessionLookup(select(sessions).where(sessions.c.id == bindparam("id")))
_BY_ALIAS = SessionLookup(
    select(sessions).where(*(sessions.c[name] == bindparam(name) for name in ("workspace", "user", "alias")))
)


def visible_to(caller: Caller) -> ColumnElement[bool]:
    """The condition for the sessions that a caller may see: their own, a shared one, or for an admin all."""
    workspace, own = sessions.c.workspace == caller.workspace, sessions.c.user == caller.user
    if caller.participant_in:
        own |= sessions.c.id == caller.participant_in
    return workspace if caller.is_admin else and_(workspace, own)


def new(workspace: str, user: str, **values: Any) -> Session:
    """A session that is not stored yet."""
    created = now()
    values = {"id": new_id("ses"), "metadata": {}, "created_at": created, "updated_at": created, **values}
    return Session(workspace=workspace, user=user, **values)


def insert(connection: Connection, *created: Session) -> None:
    _INSERT.execute(connection, [_SESSIONS.to_row(session) for session in created])
    for session in created:
        locks.own_new_session(connection, session.id)


def create(connection: Connection, caller: Caller, *, alias: str | None = None, **values: Any) -> Session:
    if alias is not None:
        if not 0 < len(alias) <= MAX_ALIAS or not alias.isprintable():
            raise InvalidRequest(f"A session id must be 1 to {MAX_ALIAS} printable characters.")
        if find(connection, caller, alias):
            raise Conflict(f"The session {alias!r} already exists.")
    session = new(caller.workspace, caller.user, alias=alias, **values)
    insert(connection, session)
    return session


def by_id(connection: Connection, session_id: str) -> Session | None:
    """Inside a write, this locks the session. So do `find` and `get`."""
    row = _BY_ID.fetch(connection, id=session_id)
    return _SESSIONS.from_row(row) if row else None


def find(connection: Connection, caller: Caller, name: str) -> Session | None:
    """Look a session up by its id or by the caller's alias. A session that the caller may not see is not found."""
    if not name.isprintable():
        return None
    session = by_id(connection, name) if name.startswith("ses_") else None
    if session and caller.may_see(session.workspace, caller.user if name == caller.participant_in else session.user):
        return session
    owned = _BY_ALIAS.fetch(connection, workspace=caller.workspace, user=caller.user, alias=name)
    return _SESSIONS.from_row(owned) if owned else None


def get(connection: Connection, caller: Caller, name: str) -> Session:
    if session := find(connection, caller, name):
        return session
    raise NotFound(f"There is no session {name!r}.")


def recent(
    connection: Connection,
    caller: Caller,
    *,
    node: str | None,
    cwd: str | None,
    after: str | None,
    limit: int,
    where: ColumnElement[bool] | None = None,
    among: Collection[str] | None = None,
    max_scanned: int | None = None,
) -> Page[Session]:
    """A page of the top-level sessions, most recently used first. It ends early after `max_scanned` sessions."""
    query = select(sessions).where(visible_to(caller), *filters_on(sessions, node=node, cwd=cwd))
    if among is None:
        query = query.where(sessions.c.parent_id.is_(None))
    else:  # written so that SQLite looks the ids up, and does not read a whole index of the top-level sessions
        query = query.where(is_among(connection, sessions.c.id, among), func.coalesce(sessions.c.parent_id, "") == "")
    if where is not None:
        query = query.where(where)
    order = sessions.c.updated_at, sessions.c.id
    later, last_scanned = list[ColumnElement[bool]](), None
    if after is not None:
        time, last_id = parse_marker(after, r"([0-9]{1,17})\.(ses_[0-9a-f]+)").groups()
        later = [tuple_(*order) < (EPOCH + int(time) * MICROSECOND, last_id)]
    if max_scanned is not None:
        listed = select(*order).where(visible_to(caller), sessions.c.parent_id.is_(None), *later)
        listed = listed.order_by(*map(desc, order)).offset(max_scanned - 1).limit(1)
        if last_scanned := connection.execute(listed).mappings().first():
            query = query.where(tuple_(*order) >= (last_scanned["updated_at"], last_scanned["id"]))
    rows = connection.execute(query.where(*later).order_by(*map(desc, order)).limit(limit + 1)).mappings().all()
    page = make_page(rows, limit, _SESSIONS.from_row, _marker_of)
    return Page(page.items, _marker_of(last_scanned)) if last_scanned and page.next is None else page


def _marker_of(row: Row) -> str:
    return f"{(row['updated_at'] - EPOCH) // MICROSECOND}.{row['id']}"


def children_and_forks(connection: Connection, caller: Caller, session_id: str) -> list[Session]:
    """A session's children and forks, oldest first."""
    related = (sessions.c.parent_id == session_id) | (sessions.c.forked_from == session_id)
    query = select(sessions).where(related, visible_to(caller)).order_by(sessions.c.created_at)
    return _SESSIONS.all(connection, query)


def update(connection: Connection, session_id: str, **values: Any) -> None:
    if "title" in values or "alias" in values:
        connection.execute(search_entries.delete().where(search_entries.c.named_session_id == session_id))
        values["is_indexed"] = False
    _UPDATE.execute(connection, [{"session": session_id, "updated_at": now(), **values}])


def clear(connection: Connection, session_id: str) -> None:
    """Delete a session's contents. That includes its notes, through which an external agent keeps its history."""
    for column in (
        messages.c.session_id,
        runs.c.session_id,
        notes.c.session_id,
        request_contents.c.session_id,
        files.c.session_id,
        sessions.c.parent_id,
    ):
        connection.execute(column.table.delete().where(column == session_id))
    update(connection, session_id, state=None, rewound_to=None)


def delete(connection: Connection, session_id: str) -> None:
    """Delete a session with its messages, runs and children. Forks stay."""
    connection.execute(sessions.delete().where(sessions.c.id == session_id))


async def prune(database: Database, unused_since: datetime) -> int:
    """Delete a batch of the sessions that have been unused since then, and return how many."""
    recently_active = runs.c.ended_at.is_(None) | (runs.c.ended_at >= unused_since)
    in_use = exists().where(runs.c.session_id == sessions.c.id, recently_active)
    old = select(sessions.c.id).where(sessions.c.parent_id.is_(None), sessions.c.updated_at < unused_since, ~in_use)

    def delete_if_still_unused(connection: Connection, candidates: Sequence[str]) -> int:
        found = connection.scalars(old.where(sessions.c.id.in_(candidates)).with_for_update(skip_locked=True)).all()
        connection.execute(sessions.delete().where(sessions.c.id.in_(found)))
        return len(found)

    # The search may read every session, so it is kept off the writer's thread.
    candidates = await database.read(lambda connection: connection.scalars(old.limit(SESSIONS_PER_PRUNE)).all())
    return await database.write(delete_if_still_unused, candidates) if candidates else 0


def workspace_names(connection: Connection) -> list[str]:
    """The workspaces that have a session. For the command line, whose user may see the whole database."""
    return sorted(connection.scalars(select(sessions.c.workspace).distinct()))


def workspace_of(connection: Connection, own_id: str) -> str | None:
    """The workspace of the session or interrupt that has this id."""
    if not own_id.isprintable():
        return None
    asking = select(interrupts.c.session_id).where(interrupts.c.id == own_id).scalar_subquery()
    return connection.scalar(select(sessions.c.workspace).where(sessions.c.id.in_([own_id, asking])))


def get_in_any_workspace(connection: Connection, local: Caller, name: str, only: str | None) -> Session:
    """Find a session by its id, by the local user's alias, or by an alias that only one session has.

    Raises:
        NotFound: There is no such session, or each is outside the workspace `only`.
        InvalidRequest: Several sessions have the alias.
    """
    named = (sessions.c.id == name) | (sessions.c.alias == name)
    found = _SESSIONS.where(connection, named, *filters_on(sessions, workspace=only)) if name.isprintable() else []
    own = [session for session in found if (session.workspace, session.user) == (local.workspace, local.user)]
    match [session for session in found if session.id == name] or own or found:
        case []:
            raise NotFound(f"There is no session {name!r}.")
        case [session]:
            return session
        case several:
            choices = ", ".join(f"{each.id} ({each.user} in {each.workspace})" for each in several)
            raise InvalidRequest(f"Several sessions have the alias {name!r}. Name one by its id: {choices}.")
