"""What agents remember about each user. No function here shows a memory to anyone but its owner, not even an admin."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import ColumnElement, Connection, func, select

from agentpool.errors import Conflict, NotFound
from agentpool.ids import new_id
from agentpool.messages import now
from agentpool.records import Page
from agentpool.requests import Caller
from agentpool.store import locks, notes
from agentpool.store.database import Database
from agentpool.store.schema import matching, memories
from agentpool.store.schema import notes as note_rows
from agentpool.store.statements import RowMapper, fetch_page

_SHARED_NOTE = "shared"


@dataclass(frozen=True, slots=True)
class UserMemory:
    """A fact about a user, as an agent wrote it down."""

    id: str
    text: str
    created_at: datetime


_MEMORIES = RowMapper(UserMemory, memories)


def mark_shared(connection: Connection, session_id: str) -> None:
    """Record that several people read a session. It stays so, whichever protocol continues it."""
    notes.update(connection, session_id, _SHARED_NOTE, "", lambda _: True)


def for_session(connection: Connection, owner: Caller, session_id: str) -> list[UserMemory] | None:
    """The owner's memories, or None if the session is shared."""
    shared = select(note_rows.c.number).where(matching(note_rows, session_id=session_id, kind=_SHARED_NOTE))
    return None if connection.scalar(shared) else of_user(connection, owner)


def of_user(connection: Connection, owner: Caller) -> list[UserMemory]:
    """The newest first."""
    return _MEMORIES.all(connection, _MEMORIES.select.where(_owned_by(owner)).order_by(memories.c.number.desc()))


def recent(connection: Connection, owner: Caller, *, after: str | None, limit: int) -> Page[UserMemory]:
    query = _MEMORIES.select.where(_owned_by(owner))
    return fetch_page(
        connection, query, memories.c.number, _MEMORIES.from_row, after=after, limit=limit, newest_first=True
    )


def add(connection: Connection, owner: Caller, text: str, *, replaces: str | None, cap: int) -> str:
    """Store a memory, unless the owner has one with this text, and return its id.

    Raises:
        NotFound: The owner has no memory `replaces`.
        Conflict: The owner has `cap` memories.
    """
    locks.lock(connection, "memories", owner.workspace, owner.user)
    if replaces:
        delete(connection, owner, replaces)
    if same := connection.scalar(select(memories.c.id).where(_owned_by(owner), memories.c.text == text)):
        return same
    if not replaces and (connection.scalar(select(func.count()).where(_owned_by(owner))) or 0) >= cap:
        raise Conflict(f"This user has {cap} memories, which is the limit. Forget or replace one first.")
    row = {"id": new_id("mem"), "workspace": owner.workspace, "user": owner.user, "text": text, "created_at": now()}
    connection.execute(memories.insert().values(row))
    return str(row["id"])


def delete(connection: Connection, owner: Caller, memory_id: str) -> None:
    deletion = memories.delete().where(_owned_by(owner), memories.c.id == memory_id)
    if not connection.execute(deletion).rowcount:
        raise NotFound(f"There is no memory {memory_id!r}.")


def _owned_by(owner: Caller) -> ColumnElement[bool]:
    return matching(memories, workspace=owner.workspace, user=owner.user)


class MemoryService:
    """Lists and deletes the caller's own memories."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def recent(self, caller: Caller, *, after: str | None, limit: int) -> Page[UserMemory]:
        return await self._database.read(recent, caller, after=after, limit=limit)

    async def delete(self, caller: Caller, memory_id: str) -> None:
        await self._database.write(delete, caller, memory_id)
