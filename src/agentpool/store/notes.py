"""Session notes: JSON that a protocol or an adapter keeps with a session, such as an id of its own.

Notes are deleted with their session.
"""

from __future__ import annotations

import base64
import json
import logging
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Text, and_, bindparam, select, type_coerce

from agentpool.errors import ManifestError, NotFound
from agentpool.manifest import Manifest
from agentpool.requests import Caller
from agentpool.store import locks, sessions
from agentpool.store.database import Database
from agentpool.store.schema import notes
from agentpool.store.schema import sessions as session_rows
from agentpool.store.statements import PreparedStatement, filters_on

if TYPE_CHECKING:
    from agentpool.store.encryption import Cipher

logger = logging.getLogger(__name__)

# An UPDATE reserves the columns' own names for its new values.
_NAMED = and_(*(notes.c[name] == bindparam(f"its_{name}") for name in ("session_id", "kind", "key")))
_VALUE = PreparedStatement(select(notes.c.value).where(_NAMED))
_INSERT = PreparedStatement(notes.insert())
_UPDATE = PreparedStatement(notes.update().where(_NAMED))
_DELETE = PreparedStatement(notes.delete().where(_NAMED))
_ENCRYPTED = "encrypted"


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
        conditions = filters_on(notes, kind=kind, key=key, session_id=session_id)
        if caller is not None:
            conditions.append(sessions.visible_to(caller))
        return await self._database.read(_find, conditions)


class SecretNotes:
    """Notes whose values are JSON objects, and are encrypted. Without a key they are stored as they are."""

    def __init__(self, database: Database, manifest: Manifest) -> None:
        self._database = database
        self._manifest = manifest
        self._notes = SessionNotes(database)

    async def put(self, session_id: str, kind: str, key: str, value: dict[str, Any]) -> None:
        """Raises `NotFound` if the session was deleted."""
        await self._notes.put(session_id, kind, key, self._encrypted(kind, key, value))

    async def find(
        self, caller: Caller | None, kind: str, session_id: str, key: str | None = None
    ) -> list[dict[str, Any]]:
        """The values that a caller may see, except those that were encrypted with another key."""
        notes = await self._notes.find(caller, kind, key=key, session_id=session_id)
        return [value for note in notes if (value := self._decrypted(kind, note.key, note.value))]

    async def encrypt_earlier(self, kind: str) -> None:
        """Encrypt the notes that were stored without a key, or by an earlier release."""
        plain = [notes.c.kind == kind, type_coerce(notes.c.value, Text).not_like(f'{{"{_ENCRYPTED}"%')]
        if (found := await self._database.read(_find, plain)) and self._cipher:
            for session_id, key, _ in found:
                await self._notes.update(session_id, kind, key, partial(self._encrypted, kind, key))

    @cached_property
    def _cipher(self) -> Cipher | None:
        from agentpool.store.encryption import cipher_for  # imports cryptography

        try:
            return cipher_for(self._manifest, self._database)
        except ManifestError:
            logger.warning("Webhooks' credentials are stored unencrypted until you set storage.encryption_key.")
            return None

    def _encrypted(self, kind: str, key: str, value: dict[str, Any] | None) -> dict[str, Any] | None:
        if value is None or _ENCRYPTED in value or self._cipher is None:
            return value
        return {_ENCRYPTED: base64.b64encode(self._cipher.encrypt(f"{kind} {key}", json.dumps(value))).decode()}

    def _decrypted(self, kind: str, key: str, stored: dict[str, Any]) -> dict[str, Any] | None:
        if _ENCRYPTED not in stored:
            return stored
        if text := self._cipher and self._cipher.decrypt(f"{kind} {key}", base64.b64decode(stored[_ENCRYPTED])):
            return json.loads(text)
        logger.warning("The note %s of %r is ignored, because it was encrypted with another key.", kind, key)
        return None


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
