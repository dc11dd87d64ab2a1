"""Collections of nodes by name, and the triggers and alerts that a node is registered with."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from agentpool.errors import NotFound
from agentpool.manifest.triggers import AlertConfig, TriggerConfig
from agentpool.requests import Caller
from agentpool.store.stored_agents import StoredAgent

Node = TypeVar("Node")


@dataclass(frozen=True, slots=True)
class AutomationSettings:
    triggers: tuple[TriggerConfig, ...] = ()
    alerts: tuple[AlertConfig, ...] = ()
    caller: Caller | None = None
    """Whom its triggers run as. None is the manifest's owner, whose webhook URLs alone are not screened."""

    def __bool__(self) -> bool:
        return bool(self.triggers or self.alerts)


@dataclass(frozen=True, slots=True)
class StoredAgentEntry(Generic[Node]):
    node: Node
    record: StoredAgent

    def is_for(self, caller: Caller) -> bool:
        """A draft is only for its creator and for admins."""
        owner = self.record.owner
        return not self.record.is_draft or caller.may_see(owner.workspace, owner.user)


class StoredAgentRegistry(Generic[Node]):
    """The nodes of stored agents, by workspace. Each manifest has its own, as they use its models and tools."""

    def __init__(self) -> None:
        self.workspaces: Mapping[str, Mapping[str, StoredAgentEntry[Node]]] = {}
        """Replaced whole at each change. It holds no name that the registry has."""
        self.catch_up: Callable[[], Awaitable[None]] | None = None
        """Reads what other processes have stored, without waiting to be told."""

    def __iter__(self) -> Iterator[Node]:
        """Those of every workspace."""
        return (entry.node for held in self.workspaces.values() for entry in held.values())

    def nodes_for(self, caller: Caller) -> dict[str, Node]:
        held = self.workspaces.get(caller.workspace, {})
        return {name: entry.node for name, entry in held.items() if entry.is_for(caller)}

    def find(self, workspace: str, name: str) -> StoredAgentEntry[Node] | None:
        return self.workspaces.get(workspace, {}).get(name)


class VisibleNodes(dict[str, Node]):
    """The nodes that one caller may use, by name. Any other name raises `NotFound`, whether or not it exists."""

    def __init__(self, nodes: Mapping[str, Node], preferred: str | None) -> None:
        super().__init__(nodes)
        self._preferred = preferred

    def __missing__(self, name: str) -> Node:
        raise NotFound(f"There is no agent or team {name!r}. Available: {', '.join(self) or 'none'}.")

    @property
    def default(self) -> Node:
        """The one for clients that name none: `default_agent`, or else the first."""
        return self.get(self._preferred or "") or self[next(iter(self), "")]
