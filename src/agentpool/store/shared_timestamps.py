"""Named times that all processes agree on: a schedule's last tick, the end of a cooldown, the start of a pause."""

from __future__ import annotations

from datetime import datetime
from typing import Literal, NamedTuple

from sqlalchemy import Connection, select

from agentpool.store.schema import ends_with, marks

Kind = Literal["tick", "watch", "skip", "pause", "cooldown", "pace", "shelf"]


class SharedTimestamp(NamedTuple):
    at: datetime
    note: str | None


def get(connection: Connection, kind: Kind, key: str) -> SharedTimestamp | None:
    row = connection.execute(select(marks.c.at, marks.c.note).where(marks.c.kind == kind, marks.c.key == key)).first()
    return SharedTimestamp(*row) if row else None


def advance(connection: Connection, kind: Kind, key: str, to: datetime, note: str | None = None) -> bool:
    """Move a mark on, if it is missing or stands before `to`. Say if it moved."""
    behind = marks.c.at < to
    statement = marks.update().where(marks.c.kind == kind, marks.c.key == key, behind).values(at=to, note=note)
    if connection.execute(statement).rowcount:
        return True
    if get(connection, kind, key):
        return False
    connection.execute(marks.insert().values(kind=kind, key=key, at=to, note=note))
    return True


def keys(connection: Connection, kind: Kind, post: str | None = None) -> set[str]:
    """Those of one kind, and of one post if it is given."""
    query = select(marks.c.key).where(marks.c.kind == kind)
    return set(connection.scalars(query if post is None else query.where(ends_with(marks.c.key, f" {post}"))))


def put(connection: Connection, kind: Kind, key: str, at: datetime, note: str | None = None) -> None:
    remove(connection, kind, key)
    connection.execute(marks.insert().values(kind=kind, key=key, at=at, note=note))


def keep_only(connection: Connection, kind: Kind, wanted: set[str]) -> None:
    for key in keys(connection, kind) - wanted:
        remove(connection, kind, key)


def remove(connection: Connection, kind: Kind, key: str) -> None:
    connection.execute(marks.delete().where(marks.c.kind == kind, marks.c.key == key))


def forget(connection: Connection, post: str) -> None:
    """Remove those whose key is a post's, or has it as its last words."""
    connection.execute(marks.delete().where((marks.c.key == post) | ends_with(marks.c.key, f" {post}")))


def prune(connection: Connection, before: datetime) -> None:
    """Forget the waits that are over, and what processes said long ago."""
    connection.execute(marks.delete().where(marks.c.kind.in_(("cooldown", "pace", "shelf")), marks.c.at < before))
