"""Agents that callers have defined. A change takes a new row, so two numbers tell whether any has changed."""

from __future__ import annotations

from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, select

from agentpool.requests import Caller
from agentpool.store.schema import stored_agents

Version = tuple[int, int | None]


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


def changed_since(connection: Connection, known: Version | None) -> tuple[Version, list[StoredAgent]] | None:
    """Every workspace's agents, the oldest first, unless they are still those of this version."""
    total, last = connection.execute(select(func.count(), func.max(stored_agents.c.number))).one()
    if (total, last) == known:
        return None
    return (total, last), [StoredAgent(*row) for row in connection.execute(_ALL.order_by(stored_agents.c.created_at))]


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


def _named(workspace: str, name: str) -> ColumnElement[bool]:
    return (stored_agents.c.workspace == workspace) & (stored_agents.c.name == name)
