"""Named times that all processes agree on: a schedule's last tick, the end of a cooldown, the start of a pause."""

from __future__ import annotations

from datetime import datetime
from typing import Literal, NamedTuple

from sqlalchemy import Connection, select

from agentpool.store.columns import ends_with
from agentpool.store.schema import marks

Kind = Literal["tick", "skip", "pause", "cooldown", "pace", "shelf"]


class Mark(NamedTuple):
    at: datetime
    note: str | None


def get(connection: Connection, kind: Kind, key: str) -> Mark | None:
    row = connection.execute(select(marks.c.at, marks.c.note).where(marks.c.kind == kind, marks.c.key == key)).first()
    return Mark(*row) if row else None


def advance(
    connection: Connection, kind: Kind, key: str, to: datetime, note: str | None = None, *, by: datetime | None = None
) -> bool:
    """Move a mark on, if it is missing or stands before `to`; or, given `by`, no later than that. Say if it moved."""
    behind = marks.c.at < to if by is None else marks.c.at <= by
    statement = marks.update().where(marks.c.kind == kind, marks.c.key == key, behind).values(at=to, note=note)
    if connection.execute(statement).rowcount:
        return True
    if get(connection, kind, key):
        return False
    connection.execute(marks.insert().values(kind=kind, key=key, at=to, note=note))
    return True


def remove(connection: Connection, kind: Kind, key: str) -> None:
    connection.execute(marks.delete().where(marks.c.kind == kind, marks.c.key == key))


def forget(connection: Connection, post: str) -> None:
    """Remove those whose key is a post's, or has it as its last words."""
    connection.execute(marks.delete().where((marks.c.key == post) | ends_with(marks.c.key, f" {post}")))


def prune(connection: Connection, before: datetime) -> None:
    """Forget the waits that are over, and what processes said long ago."""
    connection.execute(marks.delete().where(marks.c.kind.in_(("cooldown", "pace", "shelf")), marks.c.at < before))
