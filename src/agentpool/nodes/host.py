"""All that a node may know of the pool that it lives in."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from agentpool.bus import EventRecord
from agentpool.errors import Failure, NotFound, RunError
from agentpool.manifest import Manifest, redact
from agentpool.models.variants import ModelVariants
from agentpool.nodes.listeners import Listeners
from agentpool.nodes.middleware import Middleware
from agentpool.nodes.shelf import StoredAgentRegistry
from agentpool.observability.observer import Observer
from agentpool.requests import Caller, RunRequest
from agentpool.store import Cursor, Database, Run
from agentpool.tools import McpServers
from agentpool.tools.folders import SessionFolder
from agentpool.tools.permissions import reaches

if TYPE_CHECKING:
    from agentpool.nodes.node import AnyNode


class RunService(Protocol):
    """The runner, as far as nodes need it."""

    @property
    def process_id(self) -> str: ...

    async def submit(self, request: RunRequest, *, node: AnyNode | None = None) -> Run: ...

    def follow(self, run: Run, after: Cursor | None = None) -> AsyncGenerator[list[EventRecord]]: ...

    async def release(self, run: Run) -> None: ...

    async def abandon(self, run: Run, failure: Failure) -> None: ...


class HostLookup(Protocol):
    """Gives the current context, or the one that a run began under before a reload."""

    def __call__(self, run: Run | None = None) -> HostContext: ...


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


route_caller: ContextVar[Caller | None] = ContextVar("route_caller", default=None)
"""Set while a route of an agent's folder answers a request."""


@dataclass(frozen=True, slots=True, kw_only=True)
class HostContext:
    registry: Mapping[str, AnyNode]
    manifest: Manifest
    models: ModelVariants
    mcp_servers: McpServers
    storage: Database
    runner: RunService
    observer: Observer
    local_caller: Caller
    """Who stdio, the command line and Python are, and loopback callers with the admin key."""
    shared_deps: Any = None
    middleware: tuple[Middleware, ...] = ()
    """Around each run, outermost first."""
    listeners: Listeners = field(default_factory=Listeners)
    stored: StoredAgentRegistry = field(default_factory=StoredAgentRegistry)
    catalogue_node: AnyNode | None = None
    """Holds the catalogue's own tools."""

    @property
    def python_caller(self) -> Caller:
        """Whom a call of the Python API acts for."""
        return route_caller.get() or self.local_caller

    def nodes_for(self, caller: Caller) -> VisibleNodes:
        """The only place that decides which nodes a caller sees and may run."""
        nodes, allowed = self.registry, caller.agents
        if self.stored.workspaces:
            nodes = {**nodes, **self.stored.nodes_for(caller)}
        if allowed is not None:
            nodes = {name: node for name, node in nodes.items() if name in allowed}
        return VisibleNodes(nodes, self.manifest.default_agent)

    def node(self, workspace: str, name: str) -> AnyNode | None:
        """What a name means in a workspace, for work that has already been allowed."""
        shelved = self.stored.find(workspace, name)
        return shelved.node if shelved else self.registry.get(name)

    def models_for(self, caller: Caller) -> tuple[str, ...]:
        """The variants that a caller may choose, for a run or for a stored agent."""
        levels = self.manifest.catalogue.model_levels
        return tuple(name for name in self.models.names if reaches(caller, levels.get(name, "basic")))

    def check_model(self, caller: Caller, name: str | None) -> None:
        """Raises `RunError` for a variant that is above the caller's level."""
        if (level := self.manifest.catalogue.model_levels.get(name or "")) and not reaches(caller, level):
            raise RunError(
                f"The model {name} needs the permission level {level}, which {caller.user} lacks.", "refused"
            )

    async def folder(self, caller: Caller, cwd: str | None, root: Path | None = None) -> SessionFolder:
        """The folder that this caller gets for a session's `cwd`. Raises as `folders.session_folder` does."""
        return await asyncio.to_thread(SessionFolder.of, self.manifest, self.storage.path, caller, cwd, root)

    def redact(self, text: str, *, everywhere: bool = False) -> str:
        """Hide the manifest's secrets in text that is about to be stored or shown."""
        return redact(text, self.manifest.secrets, everywhere=everywhere)
