"""The firings table. A trigger's firing is stored before its run, and is open until the run's alerts are checked."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, func, select, text

from agentpool.messages import now
from agentpool.records import AlertCheck, RunStatus
from agentpool.requests import RunRequest
from agentpool.store import runs as run_rows
from agentpool.store.schema import firings, matching, runs


@dataclass(frozen=True, slots=True)
class Firing:
    """One occurrence of a trigger, with the state of its run."""

    id: str
    workspace: str
    node: str
    trigger: str
    in_turn: bool
    """Whether its run must wait until the runs of the trigger's earlier firings have ended."""
    due_at: datetime
    """The time from which any process may start its run."""
    run_id: str | None = None
    status: RunStatus | None = None
    """The run's status."""
    ended_at: datetime | None = None
    """When the run ended."""


_LATEST_RUNS = 500
_OWN_FIELDS = ("id", "workspace", "node", "trigger", "in_turn", "due_at", "run_id")
_OPEN = text("firings.checks IS NULL")  # a literal, or SQLite would not use the partial index
_WITH_RUN = firings.outerjoin(runs, runs.c.id == firings.c.run_id)
_SELECT = select(*firings.c[_OWN_FIELDS], runs.c.status, runs.c.ended_at).select_from(_WITH_RUN)


def insert(connection: Connection, firing: Firing, request: RunRequest) -> None:
    row = {name: getattr(firing, name) for name in _OWN_FIELDS}
    connection.execute(firings.insert().values(request=request, created_at=now(), **row))


def by_id(connection: Connection, firing_id: str) -> Firing | None:
    row = connection.execute(_SELECT.where(firings.c.id == firing_id)).first()
    return Firing(*row) if row else None


def all_open(connection: Connection) -> list[Firing]:
    return [Firing(*row) for row in connection.execute(_SELECT.where(_OPEN).order_by(firings.c.number))]


def count_unfinished(connection: Connection, workspace: str, node: str, trigger: str) -> int:
    same_trigger = matching(firings, workspace=workspace, node=node, trigger=trigger)
    query = select(func.count()).select_from(_WITH_RUN).where(_OPEN, runs.c.ended_at.is_(None), same_trigger)
    return connection.execute(query).scalar_one()


def runs_since(
    connection: Connection, workspace: str, node: str, trigger: str, since: datetime
) -> dict[str, RunStatus]:
    """The status, by id, of those of a trigger's latest runs that had not ended by then."""
    same_trigger = matching(firings, workspace=workspace, node=node, trigger=trigger)
    query = select(*runs.c["id", "status", "ended_at"]).select_from(firings.join(runs)).where(same_trigger)
    latest = connection.execute(query.order_by(firings.c.number.desc()).limit(_LATEST_RUNS))
    return {run.id: run.status for run in latest if (run.ended_at or since) >= since}


def checks_by_run(connection: Connection, run_ids: Collection[str]) -> dict[str, tuple[str, tuple[AlertCheck, ...]]]:
    """The firing's id and the alert checks, for those of these runs that have any."""
    query = select(firings.c.run_id, firings.c.id, firings.c.checks).where(firings.c.run_id.in_(run_ids))
    return {run_id: (firing_id, checks) for run_id, firing_id, checks in connection.execute(query) if checks}


def lease(connection: Connection, firing: Firing, until: datetime) -> RunRequest | None:
    """Reserve a firing that has no run, and return its request. None if another process was first."""
    unchanged = firings.c.due_at == firing.due_at, firings.c.run_id.is_(None)
    if not _update_open(connection, firing.id, *unchanged, due_at=until):
        return None
    return connection.scalar(select(firings.c.request).where(firings.c.id == firing.id))


def attach_run(connection: Connection, firing_id: str, run_id: str) -> None:
    if run_rows.by_id(connection, run_id):
        _update_open(connection, firing_id, run_id=run_id, request=None)
    else:  # deleted with its session
        remove_unstarted(connection, firing_id)


def remove_unstarted(connection: Connection, firing_id: str) -> None:
    connection.execute(firings.delete().where(firings.c.id == firing_id, firings.c.run_id.is_(None)))


def close(connection: Connection, firing_id: str, checks: tuple[AlertCheck, ...]) -> bool:
    """Store a firing's alert checks. Return False if it was already closed."""
    return _update_open(connection, firing_id, checks=checks, request=None)


def close_for_node(connection: Connection, workspace: str, node: str) -> None:
    """Close a node's open firings without checks. A firing that has no run yet never gets one."""
    statement = firings.update().where(_OPEN, matching(firings, workspace=workspace, node=node))
    connection.execute(statement.values(checks=(), request=None))


def prune(connection: Connection, before: datetime) -> None:
    """Delete old closed firings that never got a run. The others are deleted with their runs."""
    without_run = firings.c.run_id.is_(None), firings.c.checks.is_not(None)
    connection.execute(firings.delete().where(*without_run, firings.c.created_at < before))


def _update_open(connection: Connection, firing_id: str, *conditions: Any, **values: Any) -> bool:
    statement = firings.update().where(firings.c.id == firing_id, _OPEN, *conditions).values(**values)
    return connection.execute(statement).rowcount > 0
