"""The files that tools and agents give. Their data is stored here, and messages, events and replies refer to it by id.

A row belongs to a top-level session and is deleted with it. A fork has rows of its own, with the same ids.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from sqlalchemy import Connection, literal, select

from agentpool.messages import File, Message, Reply
from agentpool.requests import Caller
from agentpool.store.database import Database
from agentpool.store.schema import files, matching, sessions
from agentpool.store.sessions import visible_to
from agentpool.store.statements import is_among

R = TypeVar("R", bound=Reply)

_CONTENT = ("id", "name", "media_type", "size", "data")
_DELETED = b"This file was deleted."


def insert(connection: Connection, session_id: str, given: Sequence[File]) -> None:
    """Store the files that the session does not have yet. The session must be locked."""
    by_id = {file.id or "": file for file in given}
    known = select(files.c.id).where(files.c.session_id == session_id, is_among(connection, files.c.id, by_id))
    for file_id in by_id.keys() - set(connection.scalars(known)):
        values = {name: getattr(by_id[file_id], name) for name in _CONTENT}
        connection.execute(files.insert(), {"session_id": session_id, **values})


def copy(connection: Connection, messages: Iterable[Message], session_id: str) -> None:
    """Give a new session the files that the messages, which it gets copies of, refer to."""
    for file_id in {file.id for message in messages for file in message.all_files if file.id}:
        row = select(literal(session_id), *files.c[_CONTENT]).where(files.c.id == file_id).limit(1)
        connection.execute(files.insert().from_select(["session_id", *_CONTENT], row))


def session_with(connection: Connection, caller: Caller, file_id: str) -> str | None:
    """The id of a session that has this file and that the caller may see, preferably one of their own."""
    query = select(sessions.c.id).select_from(files.join(sessions)).where(visible_to(caller), files.c.id == file_id)
    return connection.scalar(query.order_by(sessions.c.user != caller.user).limit(1))


def load(connection: Connection, session_id: str, file_ids: Collection[str]) -> dict[str, File]:
    """Read files from any session of this session's owner, since a resent history may name another session's."""
    owner = connection.execute(select(sessions.c.workspace, sessions.c.user).where(sessions.c.id == session_id)).first()
    if owner is None:
        return {}
    workspace, user = owner
    owned = select(*files.c[_CONTENT]).join(sessions).where(matching(sessions, workspace=workspace, user=user))
    rows = (connection.execute(owned.where(files.c.id == file_id).limit(1)).first() for file_id in file_ids)
    return {row.id: File(row.media_type, row.data, name=row.name, id=row.id, size=row.size) for row in rows if row}


class LoadedFiles:
    """The data of some stored files."""

    def __init__(self, found: Mapping[str, File]) -> None:
        self._found = found

    @classmethod
    async def read(cls, database: Database, session_id: str, wanted: Iterable[File]) -> LoadedFiles:
        """Read those of the files that lack their data. If none does, this makes no query."""
        lacking = {file.id: file for file in wanted if file.id and file.data is None}
        if not lacking:
            return cls({})
        deleted = {key: File("text/plain", _DELETED, name=file.name) for key, file in lacking.items()}
        return cls(deleted | await database.read(load, session_id, lacking.keys()))

    def fill(self, file: File) -> File:
        """The file with its data, if that was read."""
        return self._found.get(file.id or "", file)


async def reply_with_data(database: Database, reply: R) -> R:
    """A stored reply, with the data of its files."""
    return reply.map_files((await LoadedFiles.read(database, reply.session_id or "", reply.all_files)).fill)
