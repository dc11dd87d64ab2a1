"""The pool: the nodes of one manifest, and all that they share for as long as it runs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self, TypeVar, overload

from agentpool.errors import InvalidRequest, ManifestError, Problem
from agentpool.events import Ending, Event, RunWaiting
from agentpool.interrupts import Answer
from agentpool.manifest import Manifest, load_manifest, parse_manifest
from agentpool.messages import ChatMessage
from agentpool.models.variants import ModelVariants
from agentpool.nodes.external.python import node_of
from agentpool.nodes.host import HostContext
from agentpool.nodes.node import AnyNode, reply_of, with_parts
from agentpool.nodes.registry import build_nodes
from agentpool.requests import Caller
from agentpool.runs import Runner, Sessions
from agentpool.store.location import database_for
from agentpool.store.notes import Notes
from agentpool.tools import McpServers

Node = TypeVar("Node", bound=AnyNode)


class AgentPool:
    """Builds the nodes of a manifest, and runs them inside `async with`.

    Args:
        manifest: A YAML file, or what one would hold.
        db: `sqlite:///PATH` or `memory`. It overrides `AGENTPOOL_DB` and the manifest's `storage.url`.
        shared_deps: Any object. Tools find it in `ctx.deps.shared_deps`.

    Raises:
        ManifestError: With every mistake, each at its line.
    """

    def __init__(
        self,
        manifest: str | os.PathLike[str] | Mapping[str, Any] | Manifest | None = None,
        *,
        db: str | None = None,
        shared_deps: Any = None,
    ) -> None:
        self.manifest = _read(manifest)
        self._database = database_for(self.manifest, db)
        for name, value in self.manifest.environment.items():
            os.environ.setdefault(name, value)  # providers read their keys from there
        self.runner = Runner(self._database, self.get_context)
        self.sessions = Sessions(self._database, self.manifest)
        self.notes = Notes(self._database)
        local = self.manifest.server.local_user
        self._host = HostContext(
            registry={},
            manifest=self.manifest,
            models=ModelVariants(self.manifest.model_variants, self.manifest.resilience),
            mcp_servers=McpServers(self.manifest.folder),
            storage=self._database,
            runner=self.runner,
            local_caller=Caller(local.user, local.workspace, ("admin",)),
            shared_deps=shared_deps,
        )
        self._stack: AsyncExitStack | None = None
        self._publish(build_nodes(self.manifest, self._host.mcp_servers, self._host.models))

    @classmethod
    def from_folder(cls, folder: str | os.PathLike[str], *, db: str | None = None, shared_deps: Any = None) -> Self:
        """A pool of the agents in a folder's subfolders. Raises `ManifestError`."""
        if not Path(folder).is_dir():
            raise ManifestError([Problem(str(folder), 1, 1, "there is no such folder")])
        return cls(folder, db=db, shared_deps=shared_deps)

    def get_context(self) -> HostContext:
        """What nodes see of this pool."""
        return self._host

    def __getitem__(self, name: str) -> AnyNode:
        """Raises `NotFound`, naming the nodes that there are."""
        return self.runner.node(name)

    def __contains__(self, name: object) -> bool:
        return name in self._host.registry

    def __iter__(self) -> Iterator[str]:
        return iter(self._host.registry)

    @property
    def default_node(self) -> AnyNode:
        """The one for clients that name none: `default_agent`, or else the first."""
        return self[self.manifest.default_agent or next(iter(self), "")]

    @overload
    def register(self, agent: Node, /, *, name: str | None = None) -> Node: ...
    @overload
    def register(self, agent: object, /, *, name: str | None = None) -> AnyNode: ...
    def register(self, agent: object, /, *, name: str | None = None) -> AnyNode:
        """Add a node, or anything else that `type: python` takes, under its own name or this one."""
        if self._stack is not None:
            raise InvalidRequest("Nodes can be registered only before the pool starts.")
        node = node_of(agent, name)
        if node.is_registered:
            raise InvalidRequest(f"{node.name!r} is already registered, in this or another pool.")
        name = node.name if name is None else name
        if name in self:
            raise InvalidRequest(f"The pool already has a node named {name!r}.")
        if node.display_name == node.name:
            node.display_name = name
        node.name = name
        self._publish({**self._host.registry, name: node})
        return node

    async def approve(
        self, approval_id: str, *, arguments: dict[str, Any] | None = None, for_session: bool = False
    ) -> ChatMessage[Any]:
        """Let a tool run, and wait for what its run does next. Raises as `MessageNode.run` does."""
        return await self._answer(approval_id, Answer(approved=True, arguments=arguments, for_session=for_session))

    async def reject(self, approval_id: str, reason: str | None = None) -> ChatMessage[Any]:
        """Refuse a tool, and wait for what its run does next. Raises as `MessageNode.run` does."""
        return await self._answer(approval_id, Answer(approved=False, note=reason))

    async def __aenter__(self) -> Self:
        if self._stack is not None:
            raise InvalidRequest("A pool runs once. Make a new AgentPool to start again.")
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._database)
            await stack.enter_async_context(aclosing(self._host.models))
            await stack.enter_async_context(self._host.mcp_servers)
            for node in with_parts(self._host.registry.values()):
                node.bind(self._host)
                node.seal()
                await stack.enter_async_context(node.lifespan())
            await stack.enter_async_context(self.runner.running())
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        assert self._stack is not None
        try:
            if error_type is None:
                await self.runner.drain(self.manifest.server.drain_timeout)
        finally:
            await self._stack.aclose()

    def _publish(self, nodes: dict[str, AnyNode]) -> None:
        host = replace(self._host, registry=MappingProxyType(nodes))
        for node in reversed(nodes.values()):  # the newest first: it is the one that may be refused
            node.bind(host)
        self._host = host

    async def _answer(self, interrupt_id: str, answer: Answer) -> ChatMessage[Any]:
        run, after = await self.runner.answer(self._host.local_caller, {interrupt_id: answer})
        last: Event | None = None
        async with aclosing(self.runner.follow(run, after)) as batches:
            async for batch in batches:
                if last := next((r.event for r in batch if isinstance(r.event, Ending | RunWaiting)), None):
                    break
        reply = reply_of(last)
        return self[run.node].restore(reply) if run.node in self else reply


def _read(manifest: str | os.PathLike[str] | Mapping[str, Any] | Manifest | None) -> Manifest:
    if isinstance(manifest, Manifest):
        return manifest
    if isinstance(manifest, Mapping):
        return parse_manifest(manifest, Path.cwd())
    return Manifest() if manifest is None else load_manifest(Path(manifest))
