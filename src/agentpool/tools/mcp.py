"""The tools of MCP servers. The MCP SDK is imported only when a server is configured."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import anyio
from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
from pydantic_core import SchemaValidator, core_schema

from agentpool.errors import RunError
from agentpool.manifest import McpServerConfig
from agentpool.manifest.imports import program_sources
from agentpool.tools.functions import Confirm, ToolOrigin, assign_names, needs_approval
from agentpool.tools.policy import LEVELS, is_destructive, level_for
from agentpool.tools.resources import ResourceSource

if TYPE_CHECKING:
    from mcp_types import Tool

    from agentpool.tools.mcp_connection import McpConnection

logger = logging.getLogger(__name__)

# What one agent makes of a server. Configs that differ only in these share a connection.
_TOOL_LISTS = ("enabled_tools", "disabled_tools", "requires_confirmation", "idempotent")
_POLICY_KEYS = {"name", "enabled", "optional", "timeout", "approver_role", "category", "permission_level", *_TOOL_LISTS}
# The server checks arguments against its own schema.
_ANY_ARGUMENTS = SchemaValidator(core_schema.dict_schema(core_schema.str_schema()))


class McpServers:
    """Owns the connections to MCP servers while it is entered. It may be entered in one task and left in another."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._connections: list[tuple[dict[str, Any], McpConnection]] = []
        self._sources: dict[str, dict[Path, bytes | None]] = {}
        self._entered = False
        self._inherited: list[tuple[dict[str, Any], McpConnection]] = []
        self._holders: dict[McpConnection, int] = {}

    def successor(self, folder: Path) -> McpServers:
        """One that shares this one's connection to each server that both name. Enter it before leaving this one."""
        servers = McpServers(folder)
        if folder == self._folder:
            servers._inherited, servers._holders = self._connections, self._holders
        return servers

    def toolset(
        self, configs: Iterable[McpServerConfig], *, confirm: Confirm, taken: Collection[str] = ()
    ) -> AbstractToolset[Any]:
        """One toolset over several servers, with names that avoid `taken`. It starts and holds nothing itself."""
        configs_by_connection: dict[McpConnection, list[McpServerConfig]] = {}
        for config in configs:
            if config.enabled:
                configs_by_connection.setdefault(self._connection_for(config), []).append(config)
        servers = [_Server(connection, shared) for connection, shared in configs_by_connection.items()]
        return McpToolset(servers, confirm, frozenset(taken))

    def resources(self, configs: Iterable[McpServerConfig]) -> list[ResourceSource]:
        """One source for each server."""
        return list(dict.fromkeys(self._connection_for(config) for config in configs if config.enabled))

    async def reachable(self, configs: Iterable[McpServerConfig]) -> dict[str, bool]:
        """Whether each server is up, by its name. A name that several share is up only if they all are."""
        named = [(config.name, self._connection_for(config)) for config in configs]
        await asyncio.gather(*(connection.connect() for _, connection in named))
        states: dict[str, bool] = {}
        for name, connection in named:
            name = name or connection.label
            states[name] = states.get(name, True) and connection.is_up
        return states

    async def __aenter__(self) -> Self:
        self._entered, self._inherited = True, []
        for _, connection in self._connections:
            self._hold(connection)
        try:
            await asyncio.gather(*(connection.connect() for _, connection in self._connections))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        held, self._entered = self._connections if self._entered else [], False
        with anyio.CancelScope(shield=True):
            await asyncio.gather(*(self._release(connection) for _, connection in held))

    def _hold(self, connection: McpConnection) -> None:
        self._holders[connection] = self._holders.get(connection, 0) + 1
        connection.open()

    async def _release(self, connection: McpConnection) -> None:
        self._holders[connection] -= 1
        if not self._holders[connection]:
            del self._holders[connection]
            await connection.close()

    def _connection_for(self, config: McpServerConfig) -> McpConnection:
        from agentpool.tools.mcp_connection import McpConnection

        address = config.model_dump(exclude=_POLICY_KEYS)
        # As they were when this manifest first named the server, so that only a reload takes an edited script.
        if (key := repr(address)) not in self._sources:
            self._sources[key] = program_sources(config, self._folder).digests
        address["sources"] = self._sources[key]
        for known, connection in self._connections:
            if known == address:
                return connection
        inherited = (connection for known, connection in self._inherited if known == address)
        connection = next(inherited, None) or McpConnection(config, self._folder)
        self._connections.append((address, connection))
        if self._entered:
            self._hold(connection)
        return connection


@dataclass(frozen=True, slots=True)
class _Server:
    """A server as one agent sees it. If the agent's configs name it twice, the more careful one wins."""

    connection: McpConnection
    configs: Sequence[McpServerConfig]

    def offers(self, tool: str) -> bool:
        enabled = any(config.enabled_tools is None or tool in config.enabled_tools for config in self.configs)
        return enabled and not any(tool in config.disabled_tools for config in self.configs)

    @property
    def name(self) -> str:
        return self.configs[0].name or self.connection.label

    @property
    def optional(self) -> bool:
        return all(config.optional for config in self.configs)

    def gates(self, tool: str) -> bool:
        return any(_selects(config.requires_confirmation or False, tool) for config in self.configs)

    def gates_by_hint(self, tool: Tool) -> bool:
        offering = (each for each in self.configs if each.enabled_tools is None or tool.name in each.enabled_tools)
        return is_destructive(tool) and not any(config.requires_confirmation is False for config in offering)

    def approver_role(self, tool: str, *, hinted: bool) -> str | None:
        gating = [config for config in self.configs if _selects(config.requires_confirmation or True, tool)]
        gating += self.configs if hinted else ()
        return next((config.approver_role for config in gating if config.approver_role), None)

    def labels(self, tool: str) -> dict[str, str | None]:
        offering = (config for config in self.configs if config.enabled_tools is None or tool in config.enabled_tools)
        config = max(offering, key=lambda config: LEVELS.index(level_for(config.category, config.permission_level)))
        return {"category": config.category, "permission_level": config.permission_level}

    def may_repeat(self, tool: str) -> bool:
        return all(_selects(config.idempotent, tool) for config in self.configs)

    def warn_of_unknown_names(self) -> None:
        known = {tool.name for tool in self.connection.tools}
        for config in self.configs:
            for key in _TOOL_LISTS:
                names: Collection[str] | bool | None = getattr(config, key)
                if isinstance(names, Collection) and (unknown := ", ".join(sorted(set(names) - known))):
                    logger.warning("MCP server %r has no tool %s, which %s lists", self.connection.label, unknown, key)


def _down_message(server: _Server) -> str:
    cause = server.connection.network_problem
    return f"The MCP server {server.name!r} is down{f': {cause}' if cause else ''}".rstrip(".") + "."


def _selects(selection: bool | Collection[str], tool: str) -> bool:
    return selection if isinstance(selection, bool) else tool in selection


@dataclass(frozen=True, slots=True)
class _Route:
    server: _Server
    tool: str
    definition: ToolDefinition


class McpToolset(AbstractToolset[Any]):
    """Listing its tools leaves out a server that is down. A step of a run fails for it, unless it is optional."""

    def __init__(self, servers: Sequence[_Server], confirm: Confirm, taken: Collection[str]) -> None:
        self._servers = servers
        self._confirm: Confirm = confirm
        self._taken = taken
        self._listings: list[Sequence[Tool]] = [() for _ in servers]
        self._routes: dict[str, _Route] = {}

    @property
    def id(self) -> None:
        return None

    async def for_run_step(self, ctx: RunContext[Any]) -> AbstractToolset[Any]:
        await self.require()
        return self

    async def get_instructions(self, ctx: RunContext[Any]) -> list[str]:
        return self.instructions()

    async def require(self, tools: Collection[str] | None = None) -> None:
        """Raises `RunError` if a server that is not optional is down. `tools` narrows it to those servers' tools."""
        if needed := [server for server in self._down(tools) if not server.optional]:
            await asyncio.gather(*(server.connection.connect(required=True) for server in needed))
        if down := [server for server in needed if not server.connection.is_up]:
            raise RunError(" ".join(map(_down_message, down)), "misconfigured")

    def is_missing(self, tool: str) -> bool:
        """Whether the tool is, or may be, one of a server that is down."""
        return bool(self._down([tool]))

    def instructions(self, tools: Collection[str] | None = None) -> list[str]:
        """What each server says about its use, or that it is down. `tools` narrows it to the servers of those."""
        self._update_routes()
        texts: list[str] = []
        for server in self._servers:
            offered = {name: route for name, route in self._routes.items() if route.server is server}
            names = [name for name in offered if tools is None or name in tools]
            if server in self._down(tools):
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

    def _down(self, tools: Collection[str] | None) -> list[_Server]:
        down = [server for server in self._servers if not server.connection.is_up]
        if tools is None:
            return down
        known = [route.server for name, route in self._routes.items() if name in tools]
        unknown = any(name not in self._routes for name in tools)
        return [server for server in down if server in known or (unknown and not server.connection.tools)]

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        if down := [server.connection for server in self._servers if not server.connection.is_up]:
            await asyncio.gather(*(connection.connect() for connection in down))
        self._update_routes()
        return {
            name: ToolsetTool(
                toolset=self,
                tool_def=route.definition,
                max_retries=ctx.max_retries,
                args_validator=_ANY_ARGUMENTS,
            )
            for name, route in self._routes.items()
            if route.server.connection.is_up
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if not (route := self._routes.get(name)):
            raise ToolFailed(f"The tool {name} is no longer offered, and was not called.")
        return await route.server.connection.call(route.tool, tool_args, route.server.configs[0].timeout)

    def _update_routes(self) -> None:
        # A server that is down keeps its last listing, so that the others' tools keep their names.
        listings = [server.connection.tools for server in self._servers]
        if listings == self._listings:
            return
        for server, before, now in zip(self._servers, self._listings, listings, strict=True):
            if before != now:
                server.warn_of_unknown_names()
        self._listings = listings
        offered = [
            (server, tool, ToolOrigin(f"{place} {server.connection.label}", server.configs[0].name, tool.name))
            for place, server in enumerate(self._servers)
            for tool in server.connection.tools
            if server.offers(tool.name)
        ]
        names = assign_names([origin for _, _, origin in offered], self._taken)
        self._routes = {
            name: _Route(server, tool.name, self._define(name, server, tool))
            for name, (server, tool, _) in zip(names, offered, strict=True)
        }

    def _define(self, name: str, server: _Server, tool: Tool) -> ToolDefinition:
        hinted = self._confirm != "never" and server.gates_by_hint(tool)
        role = server.approver_role(tool.name, hinted=hinted)
        asks = hinted or needs_approval(self._confirm, marked=server.gates(tool.name))
        metadata = {"idempotent": server.may_repeat(tool.name), "approver_role": role, **server.labels(tool.name)}
        return ToolDefinition(
            name=name,
            description=tool.description,
            parameters_json_schema=tool.input_schema,
            kind="unapproved" if role or asks else "function",
            metadata={key: value for key, value in metadata.items() if value} or None,
        )
