"""Session notes: JSON that a protocol or an adapter keeps with a session, such as an id of its own.

Notes are deleted with their session.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, and_, bindparam, select

from agentpool.errors import NotFound
from agentpool.requests import Caller
from agentpool.store import locks, sessions
from agentpool.store.database import Database
from agentpool.store.schema import notes
from agentpool.store.schema import sessions as session_rows
from agentpool.store.statements import PreparedStatement

# An UPDATE reserves the columns' own names for its new values.
_NAMED = and_(*(notes.c[name] == bindparam(f"its_{name}") for name in ("session_id", "kind", "key")))
_VALUE = PreparedStatement(select(notes.c.value).where(_NAMED))
_INSERT = PreparedStatement(notes.insert())
_UPDATE = PreparedStatement(notes.update().where(_NAMED))
_DELETE = PreparedStatement(notes.delete().where(_NAMED))


class SessionNote(NamedTuple):
    session_id: str
    key: str
    value: Any


class SessionNotes:
    """Reads and writes notes. Each is identified by its session, its `kind` (such as `a2a.push`) and its `key`."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def put(self, session_id: str, kind: str, key: str, value: Any) -> None:
        """Store a value, or remove the note if it is None. Raises `NotFound` if the session was deleted."""
        await self.update(session_id, kind, key, lambda _: value)

    async def update(self, session_id: str, kind: str, key: str, change: Callable[[Any], Any]) -> Any:
        """Replace a value by `change(value)` in one transaction, and return the result. None stands for no note."""
        return await self._database.write(update, session_id, kind, key, change)

    async def find(
        self, caller: Caller | None, kind: str, *, key: str | None = None, session_id: str | None = None
    ) -> list[SessionNote]:
        """The notes that a caller may see, oldest first. With no caller, those of all users."""
        conditions = [notes.c.kind == kind]
        if caller is not None:
            conditions.append(sessions.visible_to(caller))
        if key is not None:
            conditions.append(notes.c.key == key)
        if session_id is not None:
            conditions.append(notes.c.session_id == session_id)
        return await self._database.read(_find, conditions)


def update(connection: Connection, session_id: str, kind: str, key: str, change: Callable[[Any], Any]) -> Any:
    locks.lock_session(connection, session_id)
    named = {"its_session_id": session_id, "its_kind": kind, "its_key": key}
    old = next((row["value"] for row in _VALUE.fetch(connection, **named)), None)
    if (new := change(old)) is None:
        _DELETE.execute(connection, [named])
    elif old is not None:
        _UPDATE.execute(connection, [{**named, "value": new}])
    elif sessions.by_id(connection, session_id):
        _INSERT.execute(connection, [{"session_id": session_id, "kind": kind, "key": key, "value": new}])
    else:
        raise NotFound(f"There is no session {session_id!r}.")
    return new


def session_ids(connection: Connection, kind: str, key: str) -> Sequence[str]:
    """The sessions that have this note."""
    return connection.scalars(select(notes.c.session_id).where(notes.c.kind == kind, notes.c.key == key)).all()


def _find(connection: Connection, conditions: list[ColumnElement[bool]]) -> list[SessionNote]:
    query = select(notes.c.session_id, notes.c.key, notes.c.value).join(session_rows).where(*conditions)
    return [SessionNote(*row) for row in connection.execute(query.order_by(notes.c.number))]
