"""What a pool provides to its nodes: the registries of nodes, and the services that they share.

The classes are generic in the node's type, so that `MessageNode` can depend on this module and not the reverse.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from agentpool.bus import RunLog
from agentpool.decoding import well_formed
from agentpool.environment.folders import SessionFolder
from agentpool.errors import Failure, NotFound, RunError
from agentpool.events import Ending, RunWaiting, reply_of
from agentpool.knowledge.bases import KnowledgeBases
from agentpool.manifest import Manifest, redact
from agentpool.messages import Reply
from agentpool.models.variants import ModelVariants
from agentpool.nodes.hooks import Listeners, Middleware
from agentpool.observability.observer import Observer
from agentpool.records import Cursor, EventRecord, Run
from agentpool.requests import Caller, RunRequest
from agentpool.spend.meter import UsageMeter
from agentpool.spend.reservations import BudgetReservations
from agentpool.store.database import Database
from agentpool.store.stored_agents import StoredAgent
from agentpool.tools.mcp import McpServers
from agentpool.tools.policy import meets_level

Node = TypeVar("Node")
NodeIn = TypeVar("NodeIn", contravariant=True)

route_caller: ContextVar[Caller | None] = ContextVar("route_caller", default=None)
"""The caller of the request that a route in an agent folder's `api.py` is handling."""


class RunService(Protocol[NodeIn]):
    """The part of the runner that nodes use."""

    @property
    def process_id(self) -> str: ...

    async def submit(self, request: RunRequest, *, node: NodeIn | None = None) -> Run: ...

    def follow(self, run: Run, after: Cursor | None = None) -> AsyncGenerator[list[EventRecord]]: ...

    async def release(self, run: Run) -> None: ...

    async def abandon(self, run: Run, failure: Failure) -> None: ...


@dataclass(frozen=True, slots=True)
class StoredAgentEntry(Generic[Node]):
    """A stored agent's record, and the node built from it."""

    node: Node
    record: StoredAgent

    def is_for(self, caller: Caller) -> bool:
        """Whether the caller may see the agent. A draft is visible only to its creator and to admins."""
        owner = self.record.owner
        return not self.record.is_draft or caller.may_see(owner.workspace, owner.user)


class StoredAgentRegistry(Generic[Node]):
    """The nodes of stored agents. Each manifest has its own registry, as they use its models and tools."""

    def __init__(self) -> None:
        self.workspaces: Mapping[str, Mapping[str, StoredAgentEntry[Node]]] = {}
        """Entries by workspace and name, replaced whole at each change. No name is also in the pool's registry."""
        self.catch_up: Callable[[], Awaitable[None]] | None = None
        """Loads what other processes have stored, without waiting for their notification."""

    def __iter__(self) -> Iterator[Node]:
        """The nodes of all workspaces."""
        return (entry.node for entries in self.workspaces.values() for entry in entries.values())

    def nodes_for(self, caller: Caller) -> dict[str, Node]:
        entries = self.workspaces.get(caller.workspace, {})
        return {name: entry.node for name, entry in entries.items() if entry.is_for(caller)}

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
        """The node for clients that name none: `default_agent`, or else the first."""
        return self.get(self._preferred or "") or self[next(iter(self), "")]


@dataclass(frozen=True, kw_only=True)
class BaseHostContext(Generic[Node]):
    """The pool's nodes and shared services. A reload makes a new context. `HostContext` fills in the node type."""

    registry: Mapping[str, Node]
    manifest: Manifest
    models: ModelVariants
    mcp_servers: McpServers
    knowledge: KnowledgeBases
    storage: Database
    runner: RunService[Node]
    observer: Observer
    reservations: BudgetReservations
    local_caller: Caller
    """The caller on stdio, on the command line, in Python, and on loopback with the admin key."""
    shared_deps: Any = None
    middleware: tuple[Middleware, ...] = ()
    """Wraps each run, outermost first."""
    listeners: Listeners = field(default_factory=Listeners)
    stored: StoredAgentRegistry[Node] = field(default_factory=StoredAgentRegistry[Node])
    catalogue_node: Node | None = None
    """The node that holds the catalogue's own tools."""

    @property
    def python_caller(self) -> Caller:
        """The caller that a call of the Python API acts as."""
        return route_caller.get() or self.local_caller

    def nodes_for(self, caller: Caller) -> VisibleNodes[Node]:
        """The only place that decides which nodes a caller sees and may run."""
        nodes, allowed = self.registry, caller.agents
        if self.stored.workspaces:
            nodes = {**nodes, **self.stored.nodes_for(caller)}
        if allowed is not None:
            nodes = {name: node for name, node in nodes.items() if name in allowed}
        return VisibleNodes(nodes, self.manifest.default_agent)

    def node(self, workspace: str, name: str) -> Node | None:
        """Look up a node in a workspace, without checking permissions."""
        stored = self.stored.find(workspace, name)
        return stored.node if stored else self.registry.get(name)

    def models_for(self, caller: Caller) -> tuple[str, ...]:
        """The model variants that a caller may choose, for a run or for a stored agent."""
        levels = self.manifest.catalogue.model_levels
        return tuple(name for name in self.models.names if meets_level(caller, levels.get(name, "basic")))

    def check_model(self, caller: Caller, name: str | None) -> None:
        """Raises `RunError` if the model variant needs a permission level that the caller lacks."""
        if (level := self.manifest.catalogue.model_levels.get(name or "")) and not meets_level(caller, level):
            raise RunError(
                f"The model {name} needs the permission level {level}, which {caller.user} lacks.", "refused"
            )

    def meter(self, caller: Caller, agent: str, log: RunLog | None = None) -> UsageMeter:
        """The meter for the model requests that an agent makes for a caller."""
        return UsageMeter(self.reservations, self.manifest.limits, caller, agent, log)

    async def folder(self, caller: Caller, cwd: str | None, root: Path | None = None) -> SessionFolder:
        """The folder that this caller gets for a session's `cwd`. Raises as `folders.session_folder` does."""
        return await asyncio.to_thread(SessionFolder.of, self.manifest, self.storage.path, caller, cwd, root)

    def redact(self, text: str, *, everywhere: bool = False) -> str:
        """Hide the manifest's secrets in text that is about to be stored or shown."""
        return well_formed(redact(text, self.manifest.secrets, everywhere=everywhere))


async def reply_to(runner: RunService[Any], run: Run, after: Cursor | None = None) -> Reply:
    """Follow a run until it ends or waits. Raises as `MessageNode.run` does."""
    async with aclosing(runner.follow(run, after)) as batches:
        async for batch in batches:
            for _, _, event in batch:
                if isinstance(event, Ending | RunWaiting):
                    return reply_of(event)
    return reply_of(None)
