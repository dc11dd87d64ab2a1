"""The nodes of stored agents. Unlike those of the registry, they belong to a workspace and change at any time."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from agentpool.errors import NotFound
from agentpool.requests import Caller
from agentpool.store.stored_agents import StoredAgent

if TYPE_CHECKING:
    from agentpool.nodes.node import AnyNode


@dataclass(frozen=True, slots=True)
class StoredAgentEntry:
    node: AnyNode
    record: StoredAgent

    def is_for(self, caller: Caller) -> bool:
        """A draft is only for its creator and for admins."""
        owner = self.record.owner
        return not self.record.is_draft or caller.may_see(owner.workspace, owner.user)


class StoredAgentRegistry:
    """A manifest has its own, since the nodes are made of its models and tools."""

    def __init__(self) -> None:
        self.workspaces: Mapping[str, Mapping[str, StoredAgentEntry]] = {}
        """Replaced whole at each change. It holds no name that the registry has."""
        self.catch_up: Callable[[], Awaitable[None]] | None = None
        """Reads what other processes have stored, without waiting to be told."""

    def __iter__(self) -> Iterator[AnyNode]:
        """Those of every workspace."""
        return (shelved.node for held in self.workspaces.values() for shelved in held.values())

    def nodes_for(self, caller: Caller) -> dict[str, AnyNode]:
        held = self.workspaces.get(caller.workspace, {})
        return {name: shelved.node for name, shelved in held.items() if shelved.is_for(caller)}

    def find(self, workspace: str, name: str) -> StoredAgentEntry | None:
        return self.workspaces.get(workspace, {}).get(name)


class VisibleNodes(dict[str, "AnyNode"]):
    """The nodes that one caller may use, by name. Any other name raises `NotFound`, whether or not it exists."""

    def __init__(self, nodes: Mapping[str, AnyNode], preferred: str | None) -> None:
        super().__init__(nodes)
        self._preferred = preferred

    def __missing__(self, name: str) -> AnyNode:
        raise NotFound(f"There is no agent or team {name!r}. Available: {', '.join(self) or 'none'}.")

    @property
    def default(self) -> AnyNode:
        """The one for clients that name none: `default_agent`, or else the first."""
        return self.get(self._preferred or "") or self[next(iter(self), "")]
