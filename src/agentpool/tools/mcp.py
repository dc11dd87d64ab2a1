"""A pool's MCP servers, and their tools as an agent's toolset. The SDK is imported only if a server is configured."""

from __future__ import annotations

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import anyio
from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool

from agentpool.errors import RunError
from agentpool.manifest import HttpMcpServerConfig, McpServerConfig
from agentpool.manifest.approvals import unknown_arguments
from agentpool.manifest.imports import program_sources
from agentpool.tools.functions import ANY_ARGUMENTS, ToolOrigin, assign_names
from agentpool.tools.mcp_accounts import AccountStore, SignInImpossible, SignInRefused
from agentpool.tools.mcp_dialog import InputRound, SignInNeeded, UserDialog, call_with_questions, dialog_of
from agentpool.tools.policy import ConfirmMode, ToolRule
from agentpool.tools.resources import ResourceSource

if TYPE_CHECKING:
    from mcp_types import Tool

    from agentpool.tools.mcp_connection import McpConnection
    from agentpool.tools.mcp_oauth import OAuthServer

logger = logging.getLogger(__name__)

T = TypeVar("T")

START_WAIT = 2.0
"""Seconds for which a starting pool waits for its servers. After that, only the runs that need a server wait for it."""
_MAX_USER_TOOLSETS = 256
_SIGN_IN_METADATA = {"idempotent": True} | ToolRule(category="read_only").metadata

_TOOL_LISTS = ("enabled_tools", "disabled_tools", "requires_confirmation", "idempotent")
# These keys concern one agent's use of a server. Configs that differ only in them share a connection.
_RULE_KEYS = ("approval", "approver_role", "category", "permission_level")
_AGENT_KEYS = {"name", "enabled", "optional", "timeout", *_RULE_KEYS, *_TOOL_LISTS}


class McpServers:
    """Owns the connections to MCP servers while it is entered. It may be entered in one task and exited in another."""

    def __init__(self, folder: Path, accounts: AccountStore | None = None) -> None:
        """`accounts` is needed for servers that users sign in to."""
        self._folder = folder
        self._accounts = accounts
        self._oauth: dict[McpConnection, OAuthServer] = {}
        self._connections: dict[McpConnection, dict[str, Any]] = {}
        """Each connection's identity: the settings and scripts that two entries must have in common to share it."""
        self._inherited: dict[McpConnection, dict[str, Any]] = {}
        self._reference_counts: Counter[McpConnection] = Counter()
        self._source_digests: dict[str, dict[Path, bytes | None]] = {}
        self._entered = False

    def successor(self, folder: Path) -> McpServers:
        """The servers for a reloaded manifest, which reuse unchanged connections. Enter them before exiting these."""
        servers = McpServers(folder, self._accounts)
        if folder == self._folder:
            servers._inherited, servers._reference_counts = self._connections, self._reference_counts
        return servers

    def toolset(
        self, configs: Iterable[McpServerConfig], *, confirm: ConfirmMode, taken: Collection[str] = ()
    ) -> McpToolset:
        """One toolset for several servers, whose tool names avoid `taken`. It opens and closes no connection."""
        configs_by_connection: dict[McpConnection, list[McpServerConfig]] = {}
        for config in configs:
            if config.enabled:
                configs_by_connection.setdefault(self._connection_for(config), []).append(config)
        servers = [_AgentServer(each, shared, self._oauth.get(each)) for each, shared in configs_by_connection.items()]
        return McpToolset(servers, confirm, frozenset(taken))

    def resources(self, configs: Iterable[McpServerConfig]) -> list[ResourceSource]:
        """One source for each server."""
        return list(dict.fromkeys(self._connection_for(config) for config in configs if config.enabled))

    @property
    def has_oauth(self) -> bool:
        return bool(self._oauth)

    def oauth_server(self, server_id: str) -> OAuthServer | None:
        return next((server for server in self._oauth.values() if server.id == server_id), None)

    async def reachable(self, configs: Iterable[McpServerConfig]) -> dict[str, bool]:
        """Whether each server is up, by name. A name that several servers share is up only if they all are."""
        named = [(config.name, self._connection_for(config)) for config in configs]
        await asyncio.gather(*(connection.connect() for _, connection in named))
        states: dict[str, bool] = {}
        for name, connection in named:
            name = name or connection.label
            states[name] = states.get(name, True) and not connection.is_down
        return states

    async def __aenter__(self) -> Self:
        if self._accounts and self._oauth:
            self._accounts.cipher()  # so that a missing key is reported now
        self._entered, self._inherited = True, {}
        for connection in self._connections:
            self._acquire(connection)
        try:
            await asyncio.gather(*(connection.connect(max_wait=START_WAIT) for connection in self._connections))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        acquired, self._entered = self._connections if self._entered else {}, False
        with anyio.CancelScope(shield=True):
            await asyncio.gather(*map(self._release, acquired))

    def _acquire(self, connection: McpConnection) -> None:
        self._reference_counts[connection] += 1
        connection.open()

    async def _release(self, connection: McpConnection) -> None:
        self._reference_counts[connection] -= 1
        if not self._reference_counts[connection]:
            del self._reference_counts[connection]
            await connection.close()

    def _connection_for(self, config: McpServerConfig) -> McpConnection:
        from agentpool.tools.mcp_connection import McpConnection  # imports the SDK

        identity = config.model_dump(exclude=_AGENT_KEYS)
        # The script is hashed once for each manifest, so that an edited script takes effect only at a reload.
        if (key := repr(identity)) not in self._source_digests:
            self._source_digests[key] = program_sources(config, self._folder).digests
        identity["sources"] = self._source_digests[key]
        for connection, known in self._connections.items():
            if known == identity:
                return connection
        inherited = (connection for connection, known in self._inherited.items() if known == identity)
        connection = next(inherited, None)
        if isinstance(config, HttpMcpServerConfig) and config.auth:
            from agentpool.tools.mcp_oauth import OAuthServer

            assert self._accounts
            if not isinstance(connection, OAuthServer):
                connection = OAuthServer(config, self._folder, self._accounts)
            self._oauth[connection] = connection
        connection = connection or McpConnection(config, self._folder)
        self._connections[connection] = identity
        if self._entered:
            self._acquire(connection)
        return connection


@dataclass(frozen=True, slots=True)
class _AgentServer:
    """A server as one agent has configured it. If the agent names it twice, the stricter setting wins."""

    connection: McpConnection
    configs: Sequence[McpServerConfig]
    oauth: OAuthServer | None
    """Set if users sign in to the server. `connection` is then one user's, or the one without a token."""

    @property
    def is_required(self) -> bool:
        return not all(config.optional for config in self.configs)

    async def connection_for(self, dialog: UserDialog | None) -> McpConnection:
        return await self.oauth.connection_for(dialog.caller if dialog else None) if self.oauth else self.connection

    async def sign_in(self, dialog: UserDialog) -> None:
        """Connect as the user, who is asked to sign in if the server demands that. Raises `SignInRefused`."""

        async def connect() -> None:
            await (connection := await self.connection_for(dialog)).connect(required=True)
            if connection.challenge is not None:
                raise SignInNeeded(connection.challenge)

        await self._signed_in(connect, dialog)

    async def call(self, tool: str, arguments: dict[str, Any], dialog: UserDialog | None) -> Any:
        """Call a tool as the user, who is asked for any sign-in and answers that it needs."""

        async def send(answered: InputRound | None) -> Any:
            return await (await self.connection_for(dialog)).call(tool, arguments, self.configs[0].timeout, answered)

        return await self._signed_in(partial(call_with_questions, send, self.name, dialog), dialog)

    async def _signed_in(self, request: Callable[[], Awaitable[T]], dialog: UserDialog | None) -> T:
        if self.oauth and dialog:
            return await self.oauth.accounts.signed_in(request, self.oauth.id, self.name, dialog)
        return await request()

    @property
    def name(self) -> str:
        return self.configs[0].name or self.connection.label

    def offers(self, tool: str) -> bool:
        return bool(self._enabling(tool)) and not any(tool in config.disabled_tools for config in self.configs)

    def define(self, name: str, tool: Tool, confirm: ConfirmMode) -> ToolDefinition:
        rule = self._rule(tool, confirm)
        is_idempotent = all(_selects(config.idempotent, tool.name) for config in self.configs)
        return ToolDefinition(
            name=name,
            description=tool.description,
            parameters_json_schema=tool.input_schema,
            kind="unapproved" if rule.asks else "function",
            metadata=({"idempotent": True} if is_idempotent else {}) | rule.metadata or None,
        )

    def warn_of_unknown_names(self) -> None:
        known = {tool.name for tool in self.connection.tools}
        for config in self.configs:
            for key in _TOOL_LISTS:
                names: Collection[str] | bool | None = getattr(config, key)
                if isinstance(names, Collection) and (unknown := ", ".join(sorted(set(names) - known))):
                    logger.warning("MCP server %r has no tool %s, which %s lists", self.connection.label, unknown, key)
            properties = (tool.input_schema.get("properties") or () for tool in self.connection.tools)
            for index, problem in unknown_arguments(config.approval or (), set[str]().union(*properties)):
                logger.warning("MCP server %r, approval rule %d: %s", self.connection.label, index + 1, problem)

    def _rule(self, tool: Tool, confirm: ConfirmMode) -> ToolRule:
        """A tool asks if the manifest selects it, or if its server marks it as destructive and no config opts out."""
        enabling = self._enabling(tool.name)
        opted_out = confirm == "never" or any(c.requires_confirmation is False or c.approval for c in enabling)
        destructive = bool(tool.annotations and tool.annotations.destructive_hint) and not opted_out
        selected = any(_selects(config.requires_confirmation or False, tool.name) for config in self.configs)
        # A role covers the tools that its config selects, or all tools if it selects none.
        covering = [config for config in self.configs if _selects(config.requires_confirmation or True, tool.name)]
        covering += self.configs if destructive else ()
        role = next((config.approver_role for config in covering if config.approver_role and not config.approval), None)
        configured = (ToolRule.configured(c.approval, approver_role=c.approver_role) for c in self.configs)
        approval = [rules for rule in configured for rules in rule.approval]
        rules = (ToolRule(category=config.category, permission_level=config.permission_level) for config in enabling)
        strictest = max(rules, key=lambda rule: rule.strictness)
        return replace(strictest, asks=selected or destructive, approver_role=role).with_rules(approval).under(confirm)

    def _enabling(self, tool: str) -> list[McpServerConfig]:
        return [config for config in self.configs if config.enabled_tools is None or tool in config.enabled_tools]


@dataclass(frozen=True, slots=True)
class _Route:
    """The server and the server's tool name behind a tool that the model sees."""

    server: _AgentServer
    tool: str | None
    """None for the tool that signs in to the server."""
    definition: ToolDefinition


@dataclass(kw_only=True)
class _RoutedTool(ToolsetTool[Any]):
    route: _Route


class McpToolset(AbstractToolset[Any]):
    """An agent's MCP tools. A server that is down lists no tools, and fails the run unless it is optional.

    A server that lists no tools before a sign-in pauses the run for one. If it is optional, or the user declines, the
    model gets a tool that asks for the sign-in instead.
    """

    def __init__(self, servers: Sequence[_AgentServer], confirm: ConfirmMode, taken: Collection[str]) -> None:
        self._servers = servers
        self._confirm: ConfirmMode = confirm
        self._taken = taken
        self._has_oauth = any(server.oauth for server in servers)
        self._with_connections = lru_cache(_MAX_USER_TOOLSETS)(self._copy_with)
        self._listings: list[Sequence[Tool] | None] = [() for _ in servers]
        self._routes: dict[str, _Route] = {}

    @property
    def id(self) -> None:
        return None

    async def for_run_step(self, ctx: RunContext[Any]) -> AbstractToolset[Any]:
        await self.require_servers(ctx)
        return self

    async def get_instructions(self, ctx: RunContext[Any]) -> list[str]:
        return (await self.for_user(ctx)).instructions()

    async def get_tools(self, ctx: RunContext[Any], max_wait: float = math.inf) -> dict[str, ToolsetTool[Any]]:
        """The tools, without those of a server that has been connecting for over `max_wait` seconds."""
        own = await self.for_user(ctx)
        if down := own._down_servers():
            await asyncio.gather(*(server.connection.connect(max_wait=max_wait) for server in down))
        own._update_routes()
        return {
            name: _RoutedTool(
                route=route,
                toolset=self,
                tool_def=route.definition,
                max_retries=ctx.max_retries,
                args_validator=ANY_ARGUMENTS,
            )
            for name, route in own._routes.items()
            if (route.server.connection.is_up if route.tool else dialog_of(ctx))
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        assert isinstance(tool, _RoutedTool)
        dialog, route = dialog_of(ctx), tool.route
        if route.tool is None:
            assert dialog
            await route.server.sign_in(dialog)
            return f"The user is signed in to {route.server.name}."
        if route.server.connection.is_up and route.tool not in (each.name for each in route.server.connection.tools):
            raise ToolFailed(f"The tool {name} is no longer offered, and was not called.")
        return await route.server.call(route.tool, tool_args, dialog)

    async def for_user(self, ctx: RunContext[Any]) -> McpToolset:
        """The toolset on the connections of the turn's user, with the tools that the servers list for that user."""
        if not self._has_oauth:
            return self
        dialog = dialog_of(ctx)
        connections = [await server.connection_for(dialog) for server in self._servers]
        return self if connections == [s.connection for s in self._servers] else self._with_connections(*connections)

    async def require_servers(self, ctx: RunContext[Any], tools: Collection[str] | None = None) -> None:
        """Reconnect the required servers, or only those of `tools`, and have the user sign in to those that demand it.

        Raises:
            RunError: One stays down, or needs a sign-in from a caller who cannot give one.
        """
        own = await self.for_user(ctx)
        if not (required := [server for server in own._down_servers(tools) if server.is_required]):
            return
        await asyncio.gather(*(server.connection.connect(required=True) for server in required))
        down: list[_AgentServer] = []
        for server in required:
            if server.connection.challenge is not None and (dialog := dialog_of(ctx)):
                try:
                    await server.sign_in(dialog)
                except SignInImpossible as refusal:
                    raise RunError(refusal.message, "refused") from None
                except SignInRefused as refusal:
                    dialog.tell_model(refusal.message)
                server = replace(server, connection=await server.connection_for(dialog))
            down += [server] if server.connection.is_down else []
        if down:
            raise RunError(" ".join(map(_down_message, down)), "misconfigured")

    def may_be_down(self, tool: str) -> bool:
        """Whether the tool belongs, or may belong, to a server that is down."""
        return bool(self._down_servers([tool]))

    def instructions(self, tools: Collection[str] | None = None) -> list[str]:
        """The instructions of each server, or only of those of `tools`. For a server that is down, a note of that."""
        self._update_routes()
        texts: list[str] = []
        for server in self._servers:
            offered = {name: route for name, route in self._routes.items() if route.server is server}
            names = [name for name in offered if tools is None or name in tools]
            if server.connection.challenge is not None:
                continue
            if server in self._down_servers(tools):
                missing = f"its tools ({', '.join(names)}) are" if names else "its tools are"
                texts.append(
                    f"The MCP server {server.name!r} is down, so {missing} unavailable. "
                    "If the request needs them, tell the user so instead of guessing."
                )
            elif (text := server.connection.instructions) and (names or tools is None):
                renamed = [f"{offered[name].tool} is called {name}" for name in names if offered[name].tool != name]
                note = f" (here, {', '.join(renamed)})" if renamed else ""
                texts.append(f"Instructions from the MCP server {server.name!r}{note}:\n{text}")
        return texts

    def _copy_with(self, *connections: McpConnection) -> McpToolset:
        servers = [replace(server, connection=each) for server, each in zip(self._servers, connections, strict=True)]
        return McpToolset(servers, self._confirm, self._taken)

    def _down_servers(self, tools: Collection[str] | None = None) -> list[_AgentServer]:
        """The servers that are down, or only those of `tools`. An unknown tool may belong to any unlisted server."""
        down = [server for server in self._servers if not server.connection.is_up]
        if tools is None:
            return down
        owners = [route.server for name, route in self._routes.items() if name in tools]
        any_unknown = any(name not in self._routes for name in tools)
        return [server for server in down if server in owners or (any_unknown and not server.connection.tools)]

    def _update_routes(self) -> None:
        # A server that is down keeps its last listing, so that the other servers' tools keep their names.
        listings = [s.connection.tools if s.connection.challenge is None else None for s in self._servers]
        if listings == self._listings:
            return
        for server, old, new in zip(self._servers, self._listings, listings, strict=True):
            if new is not None and old != new and not server.oauth:  # such a server's tools depend on the user
                server.warn_of_unknown_names()
        self._listings = listings
        offered = [
            (server, tool, ToolOrigin(f"{index} {server.connection.label}", server.configs[0].name, tool.name))
            for index, server in enumerate(self._servers)
            for tool in listings[index] or ()
            if server.offers(tool.name)
        ]
        names = assign_names([origin for _, _, origin in offered], self._taken)
        self._routes = {
            name: _Route(server, tool.name, server.define(name, tool, self._confirm))
            for name, (server, tool, _) in zip(names, offered, strict=True)
        }
        locked = [server for server, listing in zip(self._servers, listings, strict=True) if listing is None]
        origins = [ToolOrigin(f"{i} {s.connection.label}", None, f"sign_in_to_{s.name}") for i, s in enumerate(locked)]
        for name, server in zip(assign_names(origins, {*self._taken, *names}), locked, strict=True):
            about = f"Ask the user to sign in to {server.name}. Its tools are offered to you once they have."
            definition = ToolDefinition(name=name, description=about, metadata=_SIGN_IN_METADATA)
            self._routes[name] = _Route(server, None, definition)


def _down_message(server: _AgentServer) -> str:
    cause = server.connection.network_problem
    return f"The MCP server {server.name!r} is down{f': {cause}' if cause else ''}".rstrip(".") + "."


def _selects(selection: bool | Collection[str], tool: str) -> bool:
    return selection if isinstance(selection, bool) else tool in selection
