"""Snapshots of a pool: the nodes built from one manifest, and their replacement by a reload while runs continue."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import replace
from datetime import datetime
from types import MappingProxyType

from agentpool.build.extensions import ExtensionLoader
from agentpool.build.registry import build_catalogue_node, build_nodes
from agentpool.build.validation import budget_warnings, model_problems, sandbox_problems
from agentpool.errors import Unavailable
from agentpool.messages import now
from agentpool.nodes.hooks import Listener, Middleware, Topic
from agentpool.nodes.host import StoredAgentRegistry
from agentpool.nodes.node import AnyNode, HostContext, with_parts
from agentpool.records import Run

logger = logging.getLogger(__name__)

_RETIRE_POLL_INTERVAL = 1
"""Seconds between checks of whether a replaced snapshot still has runs."""

AnyUnfinished = Callable[[datetime, datetime], Awaitable[bool]]
"""Whether this process has an unfinished run that was accepted between two times."""


class PoolSnapshot:
    """A manifest's nodes, with the MCP servers, programs and HTTP clients that they need."""

    def __init__(self, host: HostContext) -> None:
        """Build the nodes of the host's manifest. Raises `ManifestError`."""
        extensions = ExtensionLoader(host.manifest)
        self.host = replace(host, middleware=extensions.pool_middleware(), listeners=extensions.listeners())
        problems = model_problems(host.manifest)
        for problem in (*sandbox_problems(host.manifest), *budget_warnings(host.manifest)):
            if problem.severity == "warning":
                logger.warning("%s", problem)
            else:
                problems.append(problem)
        self.nodes = build_nodes(host, extensions, problems)
        self.host = replace(self.host, catalogue_node=build_catalogue_node(host), stored=StoredAgentRegistry[AnyNode]())
        self.since = now()
        self._closing = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def publish(self, registered: Mapping[str, AnyNode]) -> None:
        """Set the host's registry to the manifest's nodes and those that were registered in Python."""
        host = replace(self.host, registry=MappingProxyType({**self.nodes, **registered}))
        for node in reversed([*host.registry.values()]):  # newest first, since only that one may be refused
            node.bind(host)
        self.host = host

    def extend(self, middleware: Iterable[Middleware], listeners: Iterable[tuple[Topic, Listener]]) -> None:
        """Add the middleware and listeners that were registered in Python."""
        self.host = replace(self.host, middleware=(*self.host.middleware, *middleware))
        for topic, listener in listeners:
            self.host.listeners.add(topic, listener)

    async def open(self) -> None:
        opened = asyncio.get_running_loop().create_future()
        self._task = task = asyncio.create_task(self._run_lifespans(opened))
        try:
            await asyncio.wait([opened, task], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            task.cancel()
            await asyncio.wait([task])
            raise
        if task.done():
            task.result()

    async def close(self) -> None:
        self._closing.set()
        if self._task:
            await asyncio.shield(self._task)

    async def _run_lifespans(self, opened: asyncio.Future[None]) -> None:
        """Runs in its own task, because a lifespan must be exited in the task that entered it."""
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(aclosing(self.host.listeners))
            await stack.enter_async_context(aclosing(self.host.models))
            await stack.enter_async_context(aclosing(self.host.knowledge))
            await stack.enter_async_context(self.host.mcp_servers)
            for node in with_parts(self.nodes.values()):
                node.bind(self.host)
                node.seal()
                await stack.enter_async_context(node.lifespan())
            if self.host.catalogue_node:
                await stack.enter_async_context(self.host.catalogue_node.lifespan())
            opened.set_result(None)
            await self._closing.wait()


class PoolSnapshots:
    """The current snapshot, and replaced ones that still have runs.

    A run belongs to the snapshot that was current when it was accepted, also while it is queued or waiting.
    """

    def __init__(self, first: PoolSnapshot, any_unfinished: AnyUnfinished) -> None:
        self.current = first
        self.pinned: PoolSnapshot | None = None
        """Stays open until the pool closes, because a node that was registered in Python contains its nodes."""
        self._any_unfinished = any_unfinished
        self._replaced: dict[PoolSnapshot, datetime] = {}
        self._retiring: dict[PoolSnapshot, asyncio.Task[None]] = {}

    def host_for(self, run: Run | None) -> HostContext:
        for snapshot, until in self._replaced.items():
            if run and snapshot.since <= run.created_at < until:
                return snapshot.host
        return self.current.host

    def swap(self, new: PoolSnapshot) -> None:
        old, self.current = self.current, new
        self._replaced[old] = new.since = now()
        if old is not self.pinned:
            self._retiring[old] = asyncio.create_task(self._retire(old))

    async def aclose(self) -> None:
        for task in self._retiring.values():
            task.cancel()
        async with AsyncExitStack() as stack:
            for snapshot in {*self._replaced, *self._retiring, self.current}:
                stack.push_async_callback(snapshot.close)
            await asyncio.gather(*self._retiring.values(), return_exceptions=True)

    async def _retire(self, old: PoolSnapshot) -> None:
        """Close a snapshot once it has no runs. This polls the store, since any process may end a waiting run."""
        while True:
            await asyncio.sleep(_RETIRE_POLL_INTERVAL)
            with suppress(Unavailable):
                if not await self._any_unfinished(old.since, self._replaced[old]):
                    break
        del self._replaced[old]
        try:
            await old.close()
        except Exception:  # whatever a node's lifespan raises, the new snapshot must keep running
            logger.exception("Cannot close the nodes of an earlier manifest")
        del self._retiring[old]
