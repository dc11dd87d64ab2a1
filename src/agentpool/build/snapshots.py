"""What one manifest was built into, and how a newer one takes its place without disturbing a run."""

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
from agentpool.errors import Unavailable
from agentpool.messages import now
from agentpool.nodes.hooks import Listener, Middleware, Topic
from agentpool.nodes.node import AnyNode, HostContext, with_parts
from agentpool.nodes.registries import StoredAgentRegistry
from agentpool.records import Run

logger = logging.getLogger(__name__)

LOOK_EVERY = 1
"""Seconds between looks at whether a replaced snapshot still has runs."""

AnyUnfinished = Callable[[datetime, datetime], Awaitable[bool]]
"""Whether this process has an unfinished run that was accepted between two times."""


class PoolSnapshot:
    """A manifest's nodes, with the MCP servers, programs and HTTP clients that they need."""

    def __init__(self, host: HostContext) -> None:
        """Build the nodes of the host's manifest. Raises `ManifestError`."""
        extensions = ExtensionLoader(host.manifest)
        self.host = replace(host, middleware=extensions.pool_middleware(), listeners=extensions.listeners())
        self.nodes = build_nodes(host.manifest, host.mcp_servers, host.models, extensions)
        self.host = replace(self.host, catalogue_node=build_catalogue_node(host), stored=StoredAgentRegistry[AnyNode]())
        self.since = now()
        self._closing = asyncio.Event()
        self._holding: asyncio.Task[None] | None = None

    def publish(self, registered: Mapping[str, AnyNode]) -> None:
        """Make the registry: the manifest's nodes, and those that were registered in Python."""
        host = replace(self.host, registry=MappingProxyType({**self.nodes, **registered}))
        for node in reversed([*host.registry.values()]):  # the newest first: it is the one that may be refused
            node.bind(host)
        self.host = host

    def extend(self, middleware: Iterable[Middleware], listeners: Iterable[tuple[Topic, Listener]]) -> None:
        """Add what was given in Python to what the manifest names."""
        self.host = replace(self.host, middleware=(*self.host.middleware, *middleware))
        for topic, listener in listeners:
            self.host.listeners.add(topic, listener)

    async def open(self) -> None:
        opened = asyncio.get_running_loop().create_future()
        self._holding = holding = asyncio.create_task(self._hold(opened))
        try:
            await asyncio.wait([opened, holding], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            holding.cancel()
            await asyncio.wait([holding])
            raise
        if holding.done():
            holding.result()

    async def close(self) -> None:
        self._closing.set()
        if self._holding:
            await asyncio.shield(self._holding)

    async def _hold(self, opened: asyncio.Future[None]) -> None:
        """A task of its own, since a lifespan must be left in the task that entered it."""
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(aclosing(self.host.listeners))
            await stack.enter_async_context(aclosing(self.host.models))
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
    """A run belongs to the snapshot that was current when it was accepted, also while it is queued or waits."""

    def __init__(self, first: PoolSnapshot, any_unfinished: AnyUnfinished) -> None:
        self.current = first
        self.pinned: PoolSnapshot | None = None
        """One that stays open to the end, because a node that was registered in Python is made of its nodes."""
        self._any_unfinished = any_unfinished
        self._replaced: dict[PoolSnapshot, datetime] = {}
        self._retiring: dict[PoolSnapshot, asyncio.Task[None]] = {}

    def host_of(self, run: Run | None) -> HostContext:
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
        """Ask the store, since a run that waits may be ended by any process."""
        while True:
            await asyncio.sleep(LOOK_EVERY)
            with suppress(Unavailable):
                if not await self._any_unfinished(old.since, self._replaced[old]):
                    break
        del self._replaced[old]
        try:
            await old.close()
        except Exception:  # whatever a node's lifespan raises, the new snapshot goes on
            logger.exception("Cannot close the nodes of an earlier manifest")
        del self._retiring[old]
