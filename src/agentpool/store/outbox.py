"""The rows of the outbox. A letter names its address, never its URL, which is a secret."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from typing import Any, Literal

from sqlalchemy import Connection, func, select, text

from agentpool.errors import NotFound
from agentpool.messages import now
from agentpool.store import runs
from agentpool.store.schema import ends_with, outbox

LetterStatus = Literal["pending", "sent", "failed"]

_PENDING = text("outbox.status = 'pending'")  # a literal, or SQLite would not use the partial index


@dataclass(frozen=True, slots=True, kw_only=True)
class OutboxMessage:
    id: str
    """The same for the same news, whichever process posts it."""
    kind: str
    address: str
    """Letters of one kind and address are sent in their order."""
    subject: str
    """What the log calls it, such as "task run_1"."""
    run_id: str | None
    body: Any
    expires_at: datetime
    """It is not tried again after this."""
    status: LetterStatus = "pending"
    attempts: int = 0
    problem: str | None = None
    due_at: datetime = field(default_factory=now)


_FIELDS = [each.name for each in fields(OutboxMessage)]
_SELECT = select(*(outbox.c[name] for name in _FIELDS))


def post(connection: Connection, letter: OutboxMessage) -> None:
    """Store a letter, unless its id is known. Raises `NotFound` if its run is gone."""
    if known(connection, [letter.id]):
        return
    if letter.run_id and not runs.by_id(connection, letter.run_id):
        raise NotFound(f"There is no run {letter.run_id!r}.")
    connection.execute(outbox.insert(), {name: getattr(letter, name) for name in _FIELDS})


def known(connection: Connection, ids: Collection[str]) -> set[str]:
    return set(connection.scalars(select(outbox.c.id).where(outbox.c.id.in_(ids))))


def of_runs(connection: Connection, run_ids: Collection[str]) -> list[OutboxMessage]:
    return [OutboxMessage(**row) for row in connection.execute(_SELECT.where(outbox.c.run_id.in_(run_ids))).mappings()]


def foremost(connection: Connection, kinds: Collection[str], limit: int) -> list[OutboxMessage]:
    """The first pending letter of each address, those that are due soonest first."""
    firsts = select(func.min(outbox.c.number)).where(_PENDING).group_by(outbox.c.kind, outbox.c.address)
    query = _SELECT.where(outbox.c.number.in_(firsts.correlate(None)), outbox.c.kind.in_(kinds))
    return [OutboxMessage(**row) for row in connection.execute(query.order_by(outbox.c.due_at).limit(limit)).mappings()]


def pending_to(connection: Connection, kind: str, address: str) -> list[OutboxMessage]:
    query = _SELECT.where(_PENDING, outbox.c.kind == kind, outbox.c.address == address)
    return [OutboxMessage(**row) for row in connection.execute(query).mappings()]


def remove(connection: Connection, letter_id: str) -> None:
    connection.execute(outbox.delete().where(outbox.c.id == letter_id))


def change(connection: Connection, letter: OutboxMessage, **values: Any) -> OutboxMessage | None:
    """Change a pending letter, unless another process has since it was read."""
    unchanged = outbox.c.attempts == letter.attempts, outbox.c.due_at == letter.due_at
    statement = outbox.update().where(outbox.c.id == letter.id, _PENDING, *unchanged).values(**values)
    return replace(letter, **values) if connection.execute(statement).rowcount else None


def recall(connection: Connection, kind: str, post: str, problem: str) -> None:
    """Give up the pending letters whose address has a post's key as its last words."""
    theirs = outbox.c.kind == kind, ends_with(outbox.c.address, f" {post}")
    connection.execute(outbox.update().where(_PENDING, *theirs).values(status="failed", problem=problem, body=None))


def prune(connection: Connection, before: datetime) -> None:
    """Forget the finished ones without a run. The others go with theirs."""
    finished = outbox.c.status != "pending", outbox.c.expires_at < before
    connection.execute(outbox.delete().where(outbox.c.run_id.is_(None), *finished))
