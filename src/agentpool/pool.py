"""`AgentPool`, which builds a manifest's nodes and owns the database, runner and services that they share."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar, overload

from agentpool.adapters.python import as_node
from agentpool.build.extensions import import_sign_in
from agentpool.build.snapshots import PoolSnapshot, PoolSnapshots
from agentpool.cancellation import in_background
from agentpool.errors import InvalidRequest, ManifestError, ManifestProblem, Unavailable
from agentpool.interrupts import Answer
from agentpool.knowledge.bases import KnowledgeBases
from agentpool.manifest import Manifest, load_manifest, parse_manifest
from agentpool.manifest.imports import reloading_changed_modules
from agentpool.manifest.variables import secrets_in_url
from agentpool.messages import ChatMessage, Message
from agentpool.models.variants import ModelVariants
from agentpool.network import normalize_network_environment
from agentpool.nodes.agent_folders import import_from_agent_folder
from agentpool.nodes.hooks import Listener, Middleware, Topic
from agentpool.nodes.host import VisibleNodes, reply_to
from agentpool.nodes.node import AnyNode, HostContext, with_parts
from agentpool.nodes.plan import UserFunction
from agentpool.observability.logs import register_secrets
from agentpool.observability.observer import Observer
from agentpool.records import Run
from agentpool.requests import Caller
from agentpool.runs.dispatcher import Dispatcher
from agentpool.runs.runner import Runner
from agentpool.service import PoolService
from agentpool.spend.reservations import BudgetReservations
from agentpool.store import audit
from agentpool.store.database import NOT_RUNNING, Database
from agentpool.store.grants import Grant
from agentpool.store.location import database_for
from agentpool.tools.mcp import McpServers
from agentpool.tools.mcp_accounts import AccountStore

Node = TypeVar("Node", bound=AnyNode)

ManifestSource = str | os.PathLike[str] | Mapping[str, Any] | Manifest | None


class AgentPool:
    """Builds the nodes of a manifest, and runs them inside `async with`.

    Args:
        manifest: The path of a YAML file, or its content as a mapping.
        db: `sqlite:///PATH` or `memory`. It overrides `AGENTPOOL_DB` and the manifest's `storage.url`.
        shared_deps: Any object. Tools find it in `ctx.deps.shared_deps`.

    Raises:
        ManifestError: With every mistake, each at its line.
    """

    def __init__(self, manifest: ManifestSource = None, *, db: str | None = None, shared_deps: Any = None) -> None:
        manifest = _read_manifest(manifest)
        register_secrets(manifest.secrets.union(secrets_in_url(db or "")))
        self._database = database_for(manifest, db)
        self._exported = export_variables(manifest.environment)
        self._runner = Runner(self._database, self.get_context, _dispatcher_for(self._database))
        local = manifest.server.local_user
        host = HostContext(
            registry={},
            manifest=manifest,
            models=ModelVariants(manifest.model_variants, manifest.resilience),
            mcp_servers=McpServers(manifest.folder, AccountStore(self._database, manifest)),
            knowledge=KnowledgeBases(manifest, self._database),
            storage=self._database,
            runner=self._runner,
            observer=Observer(manifest),
            reservations=BudgetReservations(self._database, self._runner.process_id),
            local_caller=Caller(local.user, local.workspace, ("admin", *local.roles)),
            shared_deps=shared_deps,
        )
        self._stack: AsyncExitStack | None = None
        self._is_open = self._delivers_notices = False
        self._registered: dict[str, AnyNode] = {}
        self._middleware: list[Middleware] = []
        self._listeners: list[tuple[Topic, Listener]] = []
        self._reloading = asyncio.Lock()
        self._snapshots = PoolSnapshots(PoolSnapshot(host), self._runner.any_unfinished)
        self._snapshots.current.publish({})
        self.service = PoolService(self._database, manifest, self._runner, self.get_context)
        """What the protocols and the command line use."""

    @classmethod
    def from_folder(cls, folder: str | os.PathLike[str], *, db: str | None = None, shared_deps: Any = None) -> Self:
        """A pool of the agents in a folder's subfolders. Raises `ManifestError`."""
        if not Path(folder).is_dir():
            raise ManifestError([ManifestProblem(str(folder), 1, 1, "there is no such folder")])
        return cls(folder, db=db, shared_deps=shared_deps)

    @property
    def manifest(self) -> Manifest:
        """The current manifest, which `reload` replaces."""
        return self._host.manifest

    def get_context(self, run: Run | None = None) -> HostContext:
        """The current `HostContext` or, given a run, the context that it began under before any reload."""
        return self._snapshots.host_for(run)

    def nodes_for(self, caller: Caller) -> VisibleNodes[AnyNode]:
        """The nodes that this caller may use."""
        return self._host.nodes_for(caller)

    def __getitem__(self, name: str) -> AnyNode:
        """Raises `NotFound`, with the available names."""
        return self.nodes_for(self._host.local_caller)[name]

    def __contains__(self, name: object) -> bool:
        return name in self.nodes_for(self._host.local_caller)

    def __iter__(self) -> Iterator[str]:
        return iter(self.nodes_for(self._host.local_caller))

    @overload
    def register(self, agent: Node, /, *, name: str | None = None) -> Node: ...
    @overload
    def register(self, agent: object, /, *, name: str | None = None) -> AnyNode: ...
    def register(self, agent: object, /, *, name: str | None = None) -> AnyNode:
        """Add a node, or anything else that `type: python` accepts. `name` replaces its own name."""
        if self._stack is not None:
            raise InvalidRequest("Nodes can be registered only before the pool starts.")
        node = as_node(agent, name)
        if node.is_registered:
            raise InvalidRequest(f"{node.name!r} is already registered, in this or another pool.")
        name = node.name if name is None else name
        if name in self:
            raise InvalidRequest(f"The pool already has a node named {name!r}.")
        if node.display_name == node.name:
            node.display_name = name
        node.name = name
        self._snapshots.current.publish({**self._registered, name: node})
        self._registered[name] = node
        return node

    def add_middleware(self, middleware: object) -> None:
        """Add a layer around each run, inside the manifest's: an object with `before`, `after` or `on_error`."""
        if self._stack is not None:
            raise InvalidRequest("Middleware can be added only before the pool starts.")
        layer = Middleware.of(middleware)
        self._snapshots.current.extend([layer], [])
        self._middleware.append(layer)

    def add_listener(self, topic: Topic, listener: Callable[[Any], object]) -> None:
        """Call a sync or async function on each `run_completed`, `tool_executed` or `tokens_used`."""
        entry: tuple[Topic, Listener] = topic, UserFunction.of(listener)
        self._snapshots.current.extend([], [entry])
        self._listeners.append(entry)

    async def reload(self, manifest: ManifestSource = None) -> list[str]:
        """Serve another manifest, by default the same file read again. Runs that were accepted keep the old one.

        Returns:
            The changed settings that keep their old values until a restart.

        Raises:
            ManifestError: With every mistake. After any error, the old manifest is still in use.
        """
        if (source := self.manifest.path if manifest is None else manifest) is None:
            raise InvalidRequest("This pool's manifest has no file to read again. Pass the new one to `reload`.")
        async with self._reloading:
            if not self._is_open:
                raise Unavailable(NOT_RUNNING)
            new, pending = (await asyncio.to_thread(_read_manifest, source, self._exported)).for_reload(self.manifest)
            register_secrets(new.secrets)
            before = self._exported
            self._exported = export_variables(new.environment, before)
            try:
                with reloading_changed_modules([new.folder, *(home.folder for home in new.discovered_agents.values())]):
                    snapshot = await asyncio.to_thread(self._build_snapshot, new)
                    snapshot.publish({})
                    await snapshot.open()
            except BaseException:
                self._exported = export_variables(before, self._exported)
                raise
            snapshot.publish(self._registered)
            async with self.service.stored_agents.reloading(snapshot.host):
                await self._host.knowledge.stop_indexing()
                self._snapshots.swap(snapshot)
                self._host.knowledge.start_indexing(self._runner.process_id, self._host.reservations)
            with suppress(Unavailable):  # a reload works during an outage
                await self._database.write(audit.record, "manifest.reloaded", None, new.path.name if new.path else "")
            if new.approvals.notify:
                await self.deliver_notices()
            return pending

    async def approve(
        self, approval_id: str, *, arguments: dict[str, Any] | None = None, for_session: bool = False
    ) -> ChatMessage[Any]:
        """Let a tool run, and wait for what its run does next. Raises as `MessageNode.run` does."""
        return await self._answer(approval_id, Answer(approved=True, arguments=arguments, for_session=for_session))

    async def reject(self, approval_id: str, reason: str | None = None) -> ChatMessage[Any]:
        """Refuse a tool, and wait for what its run does next. Raises as `MessageNode.run` does."""
        return await self._answer(approval_id, Answer(approved=False, note=reason))

    async def grants(self, session_id: str) -> list[Grant]:
        """What was allowed for the rest of the session with this id or alias."""
        return await self.service.approvals.grants(self._host.python_caller, session_id)

    async def revoke_grant(self, session_id: str, grant_id: str) -> None:
        """Take a grant back, so that its calls ask again. Raises `NotFound`."""
        await self.service.approvals.revoke_grant(self._host.python_caller, session_id, grant_id)

    async def deliver_notices(self) -> None:
        """Send the outbox's messages until the pool stops. A daemon does, and any pool with `approvals.notify`."""
        if self._stack is None:
            raise Unavailable(NOT_RUNNING)
        if not self._delivers_notices:
            self._delivers_notices = True
            await self._stack.enter_async_context(self.service.notifier.running())

    async def steer(self, run_id: str, message: str) -> None:
        """Send a message to a run that is under way. Its model sees it at its next request.

        Raises:
            Conflict: The run has ended.
        """
        await self._runner.steer(self._host.python_caller, run_id, Message.user(message))

    async def __aenter__(self) -> Self:
        if self._stack is not None:
            raise InvalidRequest("A pool runs once. Make a new AgentPool to start again.")
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._database)
            await stack.enter_async_context(self._host.observer.exporting())
            stack.push_async_callback(self._snapshots.aclose)
            await self._snapshots.current.open()
            await self._open_registered(stack)
            await self.service.stored_agents.load()
            await stack.enter_async_context(self._runner.running())
            self._host.knowledge.start_indexing(self._runner.process_id, self._host.reservations)
            stack.push_async_callback(lambda: self._host.knowledge.stop_indexing())
            await stack.enter_async_context(self.service.stored_agents.following())
            await stack.enter_async_context(in_background(self.service.connected_accounts.clean_up()))
            self._stack, self._is_open = stack.pop_all(), True
        if self.manifest.approvals.notify:
            await self.deliver_notices()
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        assert self._stack is not None
        self._is_open = False
        try:
            async with self._reloading:  # a reload in progress would open resources that nothing closes
                pass
            if error_type is None:
                await self._runner.drain(self.manifest.server.drain_timeout)
        finally:
            await self._stack.aclose()

    @property
    def _host(self) -> HostContext:
        return self._snapshots.current.host

    async def _open_registered(self, stack: AsyncExitStack) -> None:
        """Start the nodes registered in Python. They outlive reloads, so they pin a snapshot whose nodes they use."""
        first = self._snapshots.current
        built = with_parts(first.nodes.values())
        for node in with_parts(self._registered.values()):
            if node in built:
                self._snapshots.pinned = first
            else:
                node.bind(first.host)
                node.seal()
                await stack.enter_async_context(node.lifespan())

    def _build_snapshot(self, manifest: Manifest) -> PoolSnapshot:
        import_sign_in(manifest)  # checked now, as a faulty sign-in function would lock everyone out
        old = self._host
        models = ModelVariants(manifest.model_variants, manifest.resilience)
        models.breakers = old.models.breakers  # a reload does not reset the circuit breakers
        servers = old.mcp_servers.successor(manifest.folder)
        knowledge = KnowledgeBases(manifest, self._database)
        snapshot = PoolSnapshot(
            replace(old, knowledge=knowledge, manifest=manifest, models=models, mcp_servers=servers)
        )
        for name in manifest.discovered_agents:
            import_from_agent_folder(manifest, name, "api")  # checked now, as its routes are about to be served
        snapshot.extend(self._middleware, self._listeners)
        if taken := snapshot.nodes.keys() & self._registered.keys():
            message = f"{min(taken)!r} names a node that was registered in Python; choose another name"
            raise ManifestError([manifest.problem(("agents", min(taken)), message)])
        return snapshot

    async def _answer(self, interrupt_id: str, answer: Answer) -> ChatMessage[Any]:
        segment = await self._runner.answer(self._host.python_caller, {interrupt_id: answer})
        run = segment.run
        reply = await self._runner.files.with_data(await reply_to(self._runner, run, segment.after))
        return self[run.node].restore(reply) if run.node in self else reply


def _dispatcher_for(database: Database) -> type[Dispatcher]:
    if not database.is_server:
        return Dispatcher
    from agentpool.runs.dbos_dispatcher import DbosDispatcher  # needs the `postgres` extra

    return DbosDispatcher


def export_variables(variables: Mapping[str, str], earlier: Collection[str] = ()) -> dict[str, str]:
    """Set the variables of `.env` in the environment, where providers read their keys, and return those that were set.

    They replace the `earlier` ones, and never a variable that was set outside.
    """
    added = {name: value for name, value in variables.items() if name in earlier or name not in os.environ}
    for name in set(earlier) - added.keys():
        os.environ.pop(name, None)
    os.environ.update(added)
    normalize_network_environment()
    return added


def _read_manifest(manifest: ManifestSource, exported: Collection[str] = ()) -> Manifest:
    if isinstance(manifest, Manifest):
        return manifest
    if isinstance(manifest, Mapping):
        return parse_manifest(manifest, Path.cwd())
    return Manifest() if manifest is None else load_manifest(Path(manifest), exported=exported)
