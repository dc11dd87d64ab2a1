"""Agents that callers have defined. A change takes a new row, so two numbers tell whether any has changed."""

from __future__ import annotations

from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, select, text

from agentpool.messages import now
from agentpool.records import Run
from agentpool.requests import Caller
from agentpool.store import processes, shared_timestamps
from agentpool.store import runs as run_rows
from agentpool.store.schema import UNFINISHED, interrupts, runs, sessions, stored_agents

Version = tuple[int, int | None]
EMPTY: Version = (0, None)


@dataclass(frozen=True, slots=True)
class StoredAgent:
    name: str
    owner: Caller
    """Who created it, with the rights that they had when they last saved it."""
    definition: dict[str, Any]
    created_at: datetime
    updated_at: datetime

    @property
    def is_draft(self) -> bool:
        return self.definition.get("status") == "draft"


_NAMES = [field.name for field in fields(StoredAgent)]
_ALL = select(*(stored_agents.c[name] for name in _NAMES))


def changed_since(connection: Connection, known: Version) -> tuple[Version, list[StoredAgent]] | None:
    """Every workspace's agents, the oldest first, unless they are still those of this version."""
    if (version := _version(connection)) == known:
        return None
    return version, [StoredAgent(*row) for row in connection.execute(_ALL.order_by(stored_agents.c.created_at))]


def confirm(connection: Connection, process_id: str, version: Version) -> None:
    """Say that a process serves this version."""
    shared_timestamps.remove(connection, "shelf", process_id)
    shared_timestamps.advance(connection, "shelf", process_id, now(), str(version))


def is_served_by_all(connection: Connection) -> bool:
    """Whether every living process has confirmed the current version."""
    current = str(_version(connection))
    confirmed = (shared_timestamps.get(connection, "shelf", process_id) for process_id in processes.living(connection))
    return all((mark.note if mark else str(EMPTY)) == current for mark in confirmed)


def get(connection: Connection, workspace: str, name: str) -> StoredAgent | None:
    row = connection.execute(_ALL.where(_named(workspace, name))).first()
    return None if row is None else StoredAgent(*row)


def count(connection: Connection, workspace: str) -> int:
    return connection.execute(select(func.count()).where(stored_agents.c.workspace == workspace)).scalar_one()


def put(connection: Connection, agent: StoredAgent) -> None:
    remove(connection, agent.owner.workspace, agent.name)
    values = {name: getattr(agent, name) for name in _NAMES}
    connection.execute(stored_agents.insert().values(workspace=agent.owner.workspace, **values))


def remove(connection: Connection, workspace: str, name: str) -> None:
    connection.execute(stored_agents.delete().where(_named(workspace, name)))


def idle_runs(connection: Connection, workspace: str, name: str) -> list[Run]:
    """An agent's queued and waiting runs, and those of other nodes that wait for what it asked as their delegate."""
    asking = select(interrupts.c.run_id).where(interrupts.c.node == name, interrupts.c.status == "open")
    theirs = sessions.c.workspace == workspace, (runs.c.node == name) | runs.c.id.in_(asking)
    query = select(runs.c.id).join(sessions).where(text(UNFINISHED), runs.c.status != "running", *theirs)
    return [run for run_id in connection.scalars(query).all() if (run := run_rows.by_id(connection, run_id))]


def retire_name(connection: Connection, workspace: str, name: str) -> None:
    """File a former agent's runs and sessions under a name that no node can have, and withdraw its tool grants."""
    former, in_workspace = f"{name} (deleted)", sessions.c.workspace == workspace
    ours = runs.c.session_id.in_(select(sessions.c.id).where(in_workspace))
    connection.execute(runs.update().where(runs.c.node == name, ours).values(node=former))
    connection.execute(sessions.update().where(sessions.c.node == name, in_workspace).values(node=former))
    granting = select(sessions.c.id, sessions.c.grants).where(in_workspace, sessions.c.grants != ())
    for session_id, grants in connection.execute(granting).all():
        if (kept := tuple(grant for grant in grants if not grant.startswith(f"{name}:"))) != grants:
            connection.execute(sessions.update().where(sessions.c.id == session_id).values(grants=kept))


def _version(connection: Connection) -> Version:
    total, last = connection.execute(select(func.count(), func.max(stored_agents.c.number))).one()
    return total, last


def _named(workspace: str, name: str) -> ColumnElement[bool]:
    return (stored_agents.c.workspace == workspace) & (stored_agents.c.name == name)
