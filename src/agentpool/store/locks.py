"""The locks that a write takes on what it touches. Each is held until the transaction ends.

They matter only on PostgreSQL, where the writes of replicas run side by side. On SQLite, which has one writer at a
time, and inside a read, these functions do nothing.

A session's lock is the lock on its row, so even a statement that takes no lock waits for it if it changes the session
or adds a row to it. A write that reads before it has locked anything takes `FALLBACK`, which all such writes share.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import BigInteger, Connection, Select, Table, bindparam, func, select

from agentpool.store.schema import sessions
from agentpool.store.statements import PreparedStatement, Row

LockName = tuple[str, ...]

LOCKS = "agentpool.locks"
"""During a write, PostgreSQL keeps the `TransactionLocks` under this key of `Connection.info`."""

FALLBACK: LockName = ("fallback",)
RUN_NUMBERS: LockName = ("run numbers",)
"""Commits share this lock. It is requested together with COMMIT, so a frozen replica never holds it."""

_NAMED = select(func.pg_advisory_xact_lock(bindparam("key", type_=BigInteger)))
_SESSIONS = select(sessions.c.id).with_for_update()
_SESSION = _SESSIONS.where(sessions.c.id == bindparam("id"))
_FREE_SESSIONS = _SESSIONS.where(sessions.c.id.in_(bindparam("ids", expanding=True))).with_for_update(skip_locked=True)


class SessionsLocked(Exception):
    """Other transactions hold these sessions, or they were deleted. Write to each of them in a job of its own."""

    def __init__(self, session_ids: set[str]) -> None:
        self.session_ids = session_ids


@dataclass(slots=True)
class TransactionLocks:
    """The locks of one transaction, which may run several jobs."""

    before_request: Callable[[LockName], None]
    """Called before a lock is requested from the server. It may raise to postpone the job."""
    held: set[LockName] = field(default_factory=set[LockName])
    needs_fallback: bool = True
    """Whether the current job has yet to say what it locks."""
    new_runs: list[str] = field(default_factory=list[str])
    """The ids of the runs that get their final numbers at the commit."""


def lock(connection: Connection, *name: str) -> None:
    """Lock a named thing, such as `("memories", workspace, user)`, before reading what a write depends on."""
    if locks := _to_request(connection, name):
        connection.execute(_NAMED, {"key": advisory_key(name)})
        locks.held.add(name)


def lock_session(connection: Connection, session_id: str) -> None:
    """Lock a session, and with it its runs, interrupts, messages and notes."""
    if (locks := _to_request(connection, ("session", session_id))) and connection.scalar(_SESSION, {"id": session_id}):
        locks.held.add(("session", session_id))


def lock_session_of(connection: Connection, table: Table, row_id: str) -> None:
    """Lock the session of a run, an interrupt or another row that has an `id` and a `session_id`."""
    if row_id.isprintable() and (locks := _to_request(connection, (table.name, row_id))):
        of_row = select(table.c.session_id).where(table.c.id == row_id).scalar_subquery()
        if found := connection.scalar(_SESSIONS.where(sessions.c.id == of_row)):
            locks.held.update([(table.name, row_id), ("session", found)])


def lock_sessions(connection: Connection, session_ids: Collection[str]) -> None:
    """Lock sessions for a job that can be divided. For several sessions, raises `SessionsLocked` instead of waiting."""
    if (locks := connection.info.get(LOCKS)) is None:
        return
    if len(session_ids) == 1:
        lock_session(connection, *session_ids)
        return
    locks.needs_fallback = False
    wanted = {session_id for session_id in session_ids if ("session", session_id) not in locks.held}
    if wanted and (skipped := wanted.difference(connection.scalars(_FREE_SESSIONS, {"ids": list(wanted)}))):
        raise SessionsLocked(skipped)
    locks.held.update(("session", session_id) for session_id in wanted)


class SessionLookup:
    """A query for one session's row. Inside a write it also locks the session, in the same round trip."""

    def __init__(self, query: Select[*tuple[Any, ...]]) -> None:
        self._plain, self._locking = PreparedStatement(query), query.with_for_update()

    def fetch(self, connection: Connection, **values: str) -> Row | None:
        locks = _to_request(connection, name := ("session", *values.values()))
        if locks is None:
            return next(iter(self._plain.fetch(connection, **values)), None)
        if not (row := connection.execute(self._locking, values).mappings().first()):
            lock(connection, *name)  # there is no row to lock, and another transaction may be about to add it
            row = connection.execute(self._locking, values).mappings().first()
        if row:
            locks.held.update([name, ("session", row["id"])])
        return row


def skip_fallback(connection: Connection) -> None:
    """Declare that this write takes the locks that it needs by itself, or needs none."""
    if locks := connection.info.get(LOCKS):
        locks.needs_fallback = False


def own_new_session(connection: Connection, session_id: str) -> None:
    """Count a session that this transaction has inserted as locked, since no other can see it."""
    if locks := connection.info.get(LOCKS):
        locks.needs_fallback = False
        locks.held.add(("session", session_id))


def wait_for_numbered_runs(connection: Connection) -> None:
    """Wait for the commits that have numbered their runs. No run that is stored later gets a lower number."""
    if connection.dialect.name == "postgresql":
        key = advisory_key(RUN_NUMBERS)
        connection.exec_driver_sql(f"SELECT pg_advisory_lock({key}), pg_advisory_unlock({key})")


def number_at_commit(connection: Connection, run_id: str) -> None:
    """Have a new run numbered again as it is committed, so that a follower need not wait for a slow transaction."""
    if locks := connection.info.get(LOCKS):
        locks.new_runs.append(run_id)


def advisory_key(name: LockName) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(name).encode(), digest_size=8).digest(), signed=True)


def _to_request(connection: Connection, name: LockName) -> TransactionLocks | None:
    """The transaction's locks, if this one must be requested from the server."""
    locks: TransactionLocks | None = connection.info.get(LOCKS)
    if locks is None:
        return None
    locks.needs_fallback = False
    if name in locks.held:
        return None
    locks.before_request(name)
    return locks
