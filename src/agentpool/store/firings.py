"""The rows of firings. One is stored before its run, and stays open until the run's alerts have been checked."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, func, select, text

from agentpool.messages import now
from agentpool.records import AlertCheck, RunStatus
from agentpool.requests import RunRequest
from agentpool.store import runs as run_rows
from agentpool.store.schema import firings, runs

_OPEN = text("firings.checks IS NULL")  # a literal, or SQLite would not use the partial index
_WITH_RUN = firings.outerjoin(runs, runs.c.id == firings.c.run_id)
_SELECT = select(
    *firings.c["id", "post", "trigger", "in_turn", "due_at", "run_id"], runs.c.status, runs.c.ended_at
).select_from(_WITH_RUN)


@dataclass(frozen=True, slots=True)
class Firing:
    id: str
    post: str
    trigger: str
    in_turn: bool
    """Its run starts only once those of the trigger's earlier firings have ended."""
    due_at: datetime
    """From when any process may start its run."""
    run_id: str | None = None
    status: RunStatus | None = None
    ended_at: datetime | None = None


def insert(connection: Connection, firing: Firing, request: RunRequest) -> None:
    row = {name: getattr(firing, name) for name in ("id", "post", "trigger", "in_turn", "due_at")}
    connection.execute(firings.insert().values(request=request, created_at=now(), **row))


def by_id(connection: Connection, firing_id: str) -> Firing | None:
    row = connection.execute(_SELECT.where(firings.c.id == firing_id)).first()
    return Firing(*row) if row else None


def all_open(connection: Connection) -> list[Firing]:
    return [Firing(*row) for row in connection.execute(_SELECT.where(_OPEN).order_by(firings.c.number))]


def count_unfinished(connection: Connection, post: str, trigger: str) -> int:
    same = firings.c.post == post, firings.c.trigger == trigger
    query = select(func.count()).select_from(_WITH_RUN).where(_OPEN, runs.c.ended_at.is_(None), *same)
    return connection.execute(query).scalar_one()


def take(connection: Connection, firing: Firing, until: datetime) -> RunRequest | None:
    """The request of a firing without a run, unless another process has taken it since it was read."""
    if not _change(connection, firing.id, firings.c.due_at == firing.due_at, firings.c.run_id.is_(None), due_at=until):
        return None
    return connection.scalar(select(firings.c.request).where(firings.c.id == firing.id))


def started(connection: Connection, firing_id: str, run_id: str) -> None:
    if run_rows.by_id(connection, run_id):
        _change(connection, firing_id, run_id=run_id, request=None)
    else:  # deleted with its session
        withdraw(connection, firing_id)


def withdraw(connection: Connection, firing_id: str) -> None:
    connection.execute(firings.delete().where(firings.c.id == firing_id, firings.c.run_id.is_(None)))


def close(connection: Connection, firing_id: str, checks: tuple[AlertCheck, ...]) -> bool:
    """Say whether it was this call that closed it."""
    return _change(connection, firing_id, checks=checks, request=None)


def abandon(connection: Connection, post: str) -> None:
    """Close a post's open firings unchecked. Those without a run get none."""
    connection.execute(firings.update().where(firings.c.post == post, _OPEN).values(checks=(), request=None))


def prune(connection: Connection, before: datetime) -> None:
    """Forget those that never got a run. The others go with theirs."""
    runless = firings.c.run_id.is_(None), firings.c.checks.is_not(None)
    connection.execute(firings.delete().where(*runless, firings.c.created_at < before))


def _change(connection: Connection, firing_id: str, *conditions: Any, **values: Any) -> bool:
    statement = firings.update().where(firings.c.id == firing_id, _OPEN, *conditions).values(**values)
    return connection.execute(statement).rowcount > 0
