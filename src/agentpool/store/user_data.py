"""Exports and erases a user's data, by the one list of where it is.

A table whose rows are deleted with their session needs an entry only if users should get it in an export. Every other
table must be in `USER_TABLES` or in `WITHOUT_USER_TEXT`, which a test checks.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import Column, ColumnElement, Connection, Select, Table, select

from agentpool.errors import Unavailable
from agentpool.store import notes, schema, stored_agents
from agentpool.store.database import Database
from agentpool.store.schema import audit, matching, sessions
from agentpool.store.statements import DRIVER

SESSIONS_PER_BATCH = 100

_PARTICIPANT_NOTE = "participant"

Condition = ColumnElement[bool]
ExportedRow = dict[str, Any]

READER_TIMEOUT = 30
"""Seconds to wait for reads that began before the deletion, and so still need the old pages."""
RETRY_INTERVAL = 0.1

_FULL_TEXT_INDEXES = "SELECT name FROM sqlite_master WHERE sql LIKE 'CREATE VIRTUAL TABLE % USING fts5%'"


@dataclass(frozen=True, slots=True)
class DataOwner:
    """The user whose data it is."""

    workspace: str
    user: str

    def of(self, table: Table) -> Condition:
        """The owner's rows in a table that has `workspace` and `user`."""
        return matching(table, workspace=self.workspace, user=self.user)

    @property
    def sessions(self) -> Select[str]:
        return select(sessions.c.id).where(self.of(sessions)).correlate(None)


@dataclass(frozen=True, slots=True)
class UserTable:
    """A user's rows in one table."""

    table: Table
    rows: Callable[[Connection, Table, DataOwner], Condition]
    exported: tuple[str, ...] = ()
    """The columns that the user may have. Leave out secrets, such as tokens."""
    on_erasure: Literal["delete", "keep"] | tuple[str, ...] = "delete"
    """Delete the rows, keep them, or keep them with null in these columns."""
    for_export: Callable[[ExportedRow], ExportedRow | None] = lambda row: row
    """Edits an exported row, or returns None to leave it out."""

    @property
    def key(self) -> Column[Any]:
        return next(iter(self.table.primary_key.columns))


def _by_owner(connection: Connection, table: Table, owner: DataOwner) -> Condition:
    return owner.of(table)


def _by_session(connection: Connection, table: Table, owner: DataOwner) -> Condition:
    return table.c.session_id.in_(owner.sessions)


def _by_account(connection: Connection, table: Table, owner: DataOwner) -> Condition:
    return table.c.account.in_(select(schema.connected_accounts.c.id).where(owner.of(schema.connected_accounts)))


def _given_feedback(connection: Connection, table: Table, owner: DataOwner) -> Condition:
    """Includes what an admin wrote about other users' runs."""
    run_of = schema.runs.c.id == table.c.run_id, sessions.c.workspace == owner.workspace
    return (table.c.user == owner.user) & select(schema.runs.c.id).join(sessions).where(*run_of).exists()


def _as_actor(connection: Connection, table: Table, owner: DataOwner) -> Condition:
    return matching(table, workspace=owner.workspace, actor=owner.user)


def _created_agents(connection: Connection, table: Table, owner: DataOwner) -> Condition:
    names = [agent.name for agent in stored_agents.created_by(connection, owner.workspace, owner.user)]
    return (table.c.workspace == owner.workspace) & table.c.name.in_(names)


def _unstarted_firings(connection: Connection, table: Table, owner: DataOwner) -> Condition:
    """A firing holds a request only until it has a run."""
    waiting = table.c.workspace == owner.workspace, table.c.request.is_not(None)
    found = connection.execute(select(*table.c["number", "request"]).where(*waiting))
    return table.c.number.in_([row.number for row in found if row.request.caller.user == owner.user])


def _unless_hidden(row: ExportedRow) -> ExportedRow | None:
    return None if row["body"].is_hidden else row


def _without_webhooks(row: ExportedRow) -> ExportedRow:
    definition: ExportedRow = row["definition"]
    channels = [name for name, part in definition.items() if isinstance(part, dict) and "webhook" in part]
    return {**row, "definition": definition | {name: definition[name] | {"webhook": None} for name in channels}}


USER_TABLES = (
    # Erasure goes through this list backwards, so a condition may refer to the tables above it.
    UserTable(sessions, _by_owner, ("id", "alias", "node", "title", "parent_id", "metadata", "state", "created_at")),
    UserTable(schema.messages, _by_session, ("session_id", "body"), for_export=_unless_hidden),
    UserTable(schema.runs, _by_session, ("id", "session_id", "node", "status", "prompt", "usage", "created_at")),
    UserTable(schema.interrupts, _by_session, ("id", "run_id", "kind", "message", "arguments", "status", "answer")),
    UserTable(schema.files, _by_session, ("id", "session_id", "name", "media_type", "size")),
    UserTable(schema.feedback, _given_feedback, ("id", "run_id", "rating", "comment", "correction", "created_at")),
    UserTable(schema.stored_agents, _created_agents, ("name", "definition"), for_export=_without_webhooks),
    UserTable(schema.memories, _by_owner, ("id", "text", "created_at")),
    UserTable(schema.connected_accounts, _by_owner, ("id", "server", "connected_at")),
    UserTable(schema.oauth_records, _by_account),
    UserTable(schema.firings, _unstarted_firings),
    UserTable(schema.search_entries, _by_session),
    UserTable(schema.outbox, _by_session),
    UserTable(schema.channel_tasks, _by_owner),
    UserTable(schema.api_keys, _by_owner, ("id", "roles", "created_at", "last_used_at", "revoked_at"), "keep"),
    UserTable(audit, _by_owner, ("at", "action", "target", "content"), ("content", "note")),
    UserTable(audit, _as_actor, on_erasure=("note",)),
    UserTable(schema.ledger, _by_owner, ("at", "run_id", "agent", "model", "input_tokens", "output_tokens"), "keep"),
)

WITHOUT_USER_TEXT = (
    schema.knowledge_bases,
    schema.knowledge_chunks,
    schema.knowledge_files,
    schema.knowledge_terms,
    schema.knowledge_vectors,
    schema.processes,
    schema.request_contents,  # the rows that hold any are deleted with their session
    schema.shared_timestamps,
    schema.daily_usage,
    schema.daily_spend,
    schema.reservations,
)


def is_known(connection: Connection, owner: DataOwner) -> bool:
    """Whether any table has a row of this user's."""
    queries = (select(each.key).where(each.rows(connection, each.table, owner)).limit(1) for each in USER_TABLES)
    return any(connection.execute(query).first() for query in queries)


def keys_of_rows(connection: Connection, source: UserTable, owner: DataOwner) -> Sequence[Any]:
    """The primary keys of the user's rows, in order."""
    query = select(source.key).where(source.rows(connection, source.table, owner))
    return connection.scalars(query.order_by(source.key)).all()


def exported_rows(connection: Connection, source: UserTable, keys: Sequence[Any]) -> list[ExportedRow]:
    query = select(*source.table.c[source.exported]).where(source.key.in_(keys)).order_by(source.key)
    rows = (dict(zip(source.exported, row, strict=True)) for row in connection.execute(query))
    return list(filter(None, map(source.for_export, rows)))


def record_participant(connection: Connection, session_id: str, user: str) -> None:
    """Record that a user writes in a session that another user owns, so that erasure finds it."""
    notes.update(connection, session_id, _PARTICIPANT_NOTE, user, lambda _: True)


def delete_copies(connection: Connection, owner: DataOwner) -> None:
    """Delete others' sessions that hold the user's text: shared ones, forks, and the forks of those."""
    for session_id in list(_copies(connection, owner)):
        connection.execute(sessions.delete().where(sessions.c.id == session_id))


def delete_some_sessions(connection: Connection, owner: DataOwner) -> int:
    """Delete a batch of the user's sessions, and return how many."""
    batch = owner.sessions.where(sessions.c.parent_id.is_(None)).limit(SESSIONS_PER_BATCH)
    return connection.execute(sessions.delete().where(sessions.c.id.in_(batch))).rowcount


def erase(connection: Connection, owner: DataOwner) -> None:
    """Remove what the tables hold of the user's text."""
    delete_copies(connection, owner)
    for each in reversed(USER_TABLES):
        if each.on_erasure == "delete":
            connection.execute(each.table.delete().where(each.rows(connection, each.table, owner)))
        elif each.on_erasure != "keep":
            emptied = each.table.update().values(dict.fromkeys(each.on_erasure))
            connection.execute(emptied.where(each.rows(connection, each.table, owner)))


def _copies(connection: Connection, owner: DataOwner) -> Iterator[str]:
    # The audit log still names the user's sessions, and the forks of them, that have been deleted.
    logged = select(audit.c.target).where(owner.of(audit), audit.c.action.startswith("session."))
    forks = select(sessions.c.id).where(sessions.c.workspace == owner.workspace, sessions.c.user != owner.user)
    sources = (
        sessions.c.forked_from.in_(owner.sessions) | sessions.c.forked_from.in_(logged) | sessions.c.id.in_(logged)
    )
    joined = select(schema.notes.c.session_id).where(matching(schema.notes, kind=_PARTICIPANT_NOTE, key=owner.user))
    sources |= sessions.c.id.in_(joined)
    while found := connection.scalars(forks.where(sources)).all():
        yield from found
        sources = sessions.c.forked_from.in_(found)


async def purge_deleted(database: Database) -> None:
    """Remove deleted text from a SQLite file and its write-ahead log, where it stays until its space is reused.

    The files of a database server are left to its administrator.

    Raises:
        Unavailable: Deleted text may remain.
    """
    if database.path is None:
        return
    await database.exclusive(_rewrite_file)
    deadline = time.monotonic() + READER_TIMEOUT
    while not await database.exclusive(_empty_write_ahead_log):
        if time.monotonic() > deadline:
            raise Unavailable("Another program is reading the database.")
        await asyncio.sleep(RETRY_INTERVAL)


def _rewrite_file(connection: Connection) -> None:
    # `secure_delete` would not do: it misses earlier deletions, and the copies that moving a row leaves in a page.
    driver = connection.info[DRIVER]
    for (name,) in driver.execute(_FULL_TEXT_INDEXES).fetchall():
        driver.execute(f"INSERT INTO {name}({name}) VALUES ('optimize')")
    driver.execute("VACUUM")


def _empty_write_ahead_log(connection: Connection) -> bool:
    """Returns False soon if the log is in use, since waiting here would hold up all writes."""
    driver = connection.info[DRIVER]
    (timeout,) = driver.execute("PRAGMA busy_timeout").fetchone()
    driver.execute("PRAGMA busy_timeout = 200")
    try:
        [(is_busy, _, _)] = driver.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    finally:
        driver.execute(f"PRAGMA busy_timeout = {timeout}")
    return not is_busy
