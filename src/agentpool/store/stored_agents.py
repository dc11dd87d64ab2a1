"""The table of agents that users have defined.

A change replaces the row, so the row count and the highest row number identify a version of the whole table.
"""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, select, text

from agentpool.messages import now
from agentpool.records import Run
from agentpool.requests import Caller
from agentpool.store import locks, processes, shared_timestamps
from agentpool.store import runs as run_rows
from agentpool.store import sessions as session_rows
from agentpool.store.schema import UNFINISHED, interrupts, runs, sessions, stored_agents
from agentpool.store.shared_timestamps import TimestampKey
from agentpool.store.statements import RowMapper

Version = tuple[int, int | None]
EMPTY: Version = (0, None)


@dataclass(frozen=True, slots=True)
class StoredAgent:
    """The row of an agent that a user has defined."""

    name: str
    owner: Caller
    """The creator, with the rights that they had at their last save."""
    definition: dict[str, Any]
    created_at: datetime
    updated_at: datetime

    @property
    def is_draft(self) -> bool:
        return self.definition.get("status") == "draft"


_AGENTS = RowMapper(StoredAgent, stored_agents)


def changed_since(connection: Connection, known: Version) -> tuple[Version, list[StoredAgent]] | None:
    """The current version and every workspace's agents, oldest first. None if the version is still `known`."""
    if (version := _version(connection)) == known:
        return None
    return version, _AGENTS.all(connection, _AGENTS.select.order_by(stored_agents.c.created_at))


def confirm_version(connection: Connection, process_id: str, version: Version) -> None:
    """Record that a process serves this version."""
    shared_timestamps.put(connection, TimestampKey("stored_agents", name=process_id), now(), str(version))


def is_served_by_all(connection: Connection) -> bool:
    """Whether every live process has confirmed the current version."""
    current = str(_version(connection))
    keys = (TimestampKey("stored_agents", name=process_id) for process_id in processes.live_ids(connection))
    confirmations = (shared_timestamps.get(connection, key) for key in keys)
    return all((each.note if each else str(EMPTY)) == current for each in confirmations)


def get(connection: Connection, workspace: str, name: str) -> StoredAgent | None:
    """Inside a write, this locks the whole table, so that its rows are numbered in commit order."""
    locks.lock(connection, stored_agents.name)
    return _AGENTS.first(connection, _named(workspace, name))


def created_by(connection: Connection, workspace: str, user: str) -> list[StoredAgent]:
    locks.lock(connection, stored_agents.name)
    agents = _AGENTS.where(connection, stored_agents.c.workspace == workspace)
    return [agent for agent in agents if agent.owner.user == user]


def count(connection: Connection, workspace: str) -> int:
    return connection.execute(select(func.count()).where(stored_agents.c.workspace == workspace)).scalar_one()


def put(connection: Connection, agent: StoredAgent) -> None:
    remove(connection, agent.owner.workspace, agent.name)
    connection.execute(stored_agents.insert().values(workspace=agent.owner.workspace, **_AGENTS.to_row(agent)))


def remove(connection: Connection, workspace: str, name: str) -> None:
    locks.lock(connection, stored_agents.name)
    connection.execute(stored_agents.delete().where(_named(workspace, name)))


def idle_runs(connection: Connection, workspace: str, name: str) -> list[Run]:
    """An agent's queued and waiting runs, and other nodes' runs that wait on an interrupt that it raised."""
    asking = select(interrupts.c.run_id).where(interrupts.c.node == name, interrupts.c.status == "open")
    involved = sessions.c.workspace == workspace, (runs.c.node == name) | runs.c.id.in_(asking)
    query = select(runs.c.id).join(sessions).where(text(UNFINISHED), runs.c.status != "running", *involved)
    return [run for run_id in connection.scalars(query).all() if (run := run_rows.by_id(connection, run_id))]


def retire_name(connection: Connection, workspace: str, name: str) -> None:
    """Move a deleted agent's runs and sessions to a name that no node can have, and revoke its tool grants."""
    former, in_workspace = f"{name} (deleted)", sessions.c.workspace == workspace
    in_its_sessions = runs.c.session_id.in_(select(sessions.c.id).where(in_workspace))
    connection.execute(runs.update().where(runs.c.node == name, in_its_sessions).values(node=former))
    connection.execute(sessions.update().where(sessions.c.node == name, in_workspace).values(node=former))
    granting = select(sessions.c.id, sessions.c.grants).where(in_workspace, sessions.c.grants != ())

    def others(grants: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(grant for grant in grants if not grant.startswith(f"{name}:"))

    for session_id, grants in connection.execute(granting).all():
        if others(grants) != grants and (locked := session_rows.by_id(connection, session_id)):
            connection.execute(
                sessions.update().where(sessions.c.id == session_id).values(grants=others(locked.grants))
            )


def _version(connection: Connection) -> Version:
    total, last = connection.execute(select(func.count(), func.max(stored_agents.c.number))).one()
    return total, last


def _named(workspace: str, name: str) -> ColumnElement[bool]:
    return (stored_agents.c.workspace == workspace) & (stored_agents.c.name == name)
