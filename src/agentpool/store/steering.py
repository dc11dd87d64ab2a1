"""The steering table: messages for a run that is under way, kept until they are in a transcript."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from sqlalchemy import Connection, bindparam, select

from agentpool.messages import Message, now
from agentpool.store import transcripts
from agentpool.store.schema import steering
from agentpool.store.statements import PreparedStatement

IS_PENDING = steering.c.message.is_not(None)

_PENDING = PreparedStatement(
    select(steering.c.message, steering.c.needs_hooks)
    .where(steering.c.run_id == bindparam("run"), IS_PENDING)
    .order_by(steering.c.number)
)


def add(connection: Connection, run_id: str, message: Message, key: str | None, *, needs_hooks: bool) -> None:
    row = {"run_id": run_id, "id": message.id, "key": key, "message": message, "needs_hooks": needs_hooks}
    connection.execute(steering.insert(), row)


def has_key(connection: Connection, run_id: str, key: str) -> bool:
    query = select(steering.c.number).where(steering.c.run_id == run_id, steering.c.key == key)
    return connection.scalar(query) is not None


def pending(connection: Connection, run_id: str) -> list[Message]:
    """The messages that the run has not taken, oldest first."""
    return [row["message"] for row in _PENDING.fetch(connection, run=run_id)]


def mark_taken(connection: Connection, run_id: str, message_ids: Collection[str]) -> None:
    """Call this in the transaction that adds the messages to a transcript."""
    taken = steering.update().where(steering.c.run_id == run_id, steering.c.id.in_(message_ids))
    connection.execute(taken.values(message=None))


def move_to_transcript(connection: Connection, run_id: str, session_id: str) -> None:
    """Keep the messages that an ending run has not taken in its session, for the next turn.

    A message that middleware has yet to see gets the status `failed`, so that no model is shown it.
    """
    left = [
        replace(row["message"], run_id=run_id, status="failed" if row["needs_hooks"] else "complete", created_at=now())
        for row in _PENDING.fetch(connection, run=run_id)
    ]
    if left:
        transcripts.append(connection, ((session_id, message) for message in left))
        mark_taken(connection, run_id, [message.id for message in left])
