"""The catalogue of every tool that a manifest declares, and the search that keeps a large set of tools out of a prompt.

Stored agents choose their tools from the catalogue.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Protocol

from pydantic_ai import RunContext, Tool, ToolDefinition
from pydantic_ai.models import Model
from pydantic_ai.toolsets import AbstractToolset, CombinedToolset, ToolsetTool
from pydantic_ai.usage import RunUsage

from agentpool.errors import RunError
from agentpool.manifest.approvals import ApprovalRules
from agentpool.manifest.values import Category, PermissionLevel
from agentpool.requests import Caller
from agentpool.tools.mcp import START_WAIT, McpToolset
from agentpool.tools.policy import ToolRule, meets_level, rule_for_agent

LISTING_WAIT = 10.0
"""Seconds for which a listing waits for an MCP server that has begun to connect."""

_SEARCH_TOOL = "search_tools"


@dataclass(frozen=True, slots=True)
class CatalogueEntry:
    """A tool. `parameters` is a JSON Schema, and `allowed` says whether the caller has its permission level."""

    name: str
    description: str | None
    parameters: dict[str, Any]
    category: Category
    permission_level: PermissionLevel
    requires_approval: bool
    allowed: bool


class ToolOwner(Protocol):
    """An agent whose tools are in the catalogue."""

    model: Model
    tools: list[Tool[Any]]
    toolsets: Sequence[AbstractToolset[Any]]
    approval: Sequence[ApprovalRules]


class ToolCatalogue:
    """Tools by name. Among tools with the same name, functions win over toolsets, and then the strictest rule wins.

    The winner's calls must pass the approval rules of all those tools, and of their agents.
    """

    def __init__(self, owners: Sequence[ToolOwner]) -> None:
        self._owners = owners
        self._tools: dict[str, Tool[Any]] = {}
        for owner, tool in ((each, tool) for each in owners for tool in each.tools):
            known, metadata = self._tools.get(tool.name), tool.metadata or {}
            if metadata.get("kind") == "delegate" or "delegation" in metadata:
                continue  # these reach only their own agent's delegates
            winner = tool if known is None or _is_stricter(tool.tool_def, known.tool_def) else known
            if rules := _approval_metadata(tool.tool_def, owner, known and known.tool_def):
                winner = copy.copy(winner)
                winner.metadata = (winner.metadata or {}) | rules
            self._tools[tool.name] = winner

    async def entries(self, caller: Caller, *, with_toolsets: bool = True) -> list[CatalogueEntry]:
        """All tools, sorted by name, without those of MCP servers that are down."""
        listed: dict[str, _SourcedTool] = {}
        if self._owners and with_toolsets:  # the model is never called, but pydantic-ai needs one in the context
            ctx = RunContext(deps=None, model=self._owners[0].model, usage=RunUsage())
            listed = await _list_tools(self._owners, ctx, LISTING_WAIT)
        definitions = {name: tool.tool_def for name, tool in (listed | self._tools).items()}
        return [_entry(definitions[name], caller) for name in sorted(definitions)]

    def choose(self, names: Iterable[str]) -> tuple[list[Tool[Any]], list[AbstractToolset[Any]]]:
        """The tools and toolsets for an agent with only these tools. Its runs fail while a required tool is missing."""
        chosen = list(dict.fromkeys(names))
        in_toolsets = [name for name in chosen if name not in self._tools]
        tools = [self._tools[name] for name in chosen if name in self._tools]
        return tools, [_ChosenTools(self._owners, in_toolsets)] if in_toolsets else []


@dataclass(kw_only=True)
class _SourcedTool(ToolsetTool[Any]):
    source: AbstractToolset[Any]
    original: ToolsetTool[Any]


class _ChosenTools(AbstractToolset[Any]):
    """Some of the tools of toolsets that other agents keep open."""

    def __init__(self, owners: Sequence[ToolOwner], names: Collection[str]) -> None:
        self._owners = owners
        self._names = names
        self._mcp = [toolset for owner in owners for toolset in owner.toolsets if isinstance(toolset, McpToolset)]

    @property
    def id(self) -> None:
        return None

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await self._list(ctx)
        if missing := [name for name in self._names if name not in tools]:
            for toolset in self._mcp:
                await toolset.require_servers(ctx, missing)
            tools = await self._list(ctx)
        views = [await toolset.for_user(ctx) for toolset in self._mcp] if missing else []
        removed = [name for name in missing if name not in tools and not any(t.may_be_down(name) for t in views)]
        if removed:
            raise RunError(f"The catalogue lacks {', '.join(removed)}: it was removed.", "misconfigured")
        return {name: tools[name] for name in self._names if name in tools}

    async def get_instructions(self, ctx: RunContext[Any]) -> list[str]:
        tools = await self._list(ctx)
        texts: list[str] = []
        for toolset in self._mcp:
            names = [name for name in self._names if name not in tools or tools[name].source is toolset]
            texts += (await toolset.for_user(ctx)).instructions(names)
        return list(dict.fromkeys(texts))

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        assert isinstance(tool, _SourcedTool)
        return await tool.source.call_tool(name, tool_args, ctx, tool.original)

    async def _list(self, ctx: RunContext[Any]) -> dict[str, _SourcedTool]:
        """Wait longer for slow servers only while a chosen tool is missing, since any of them may have it."""
        for factor in (1, 2, 4, 8, 16):
            if (tools := await _list_tools(self._owners, ctx, factor * START_WAIT)).keys() >= set(self._names):
                return tools
        return await _list_tools(self._owners, ctx, math.inf)


async def _list_tools(owners: Iterable[ToolOwner], ctx: RunContext[Any], max_wait: float) -> dict[str, _SourcedTool]:
    tools: dict[str, _SourcedTool] = {}
    for owner, toolset in ((each, toolset) for each in owners for toolset in each.toolsets):
        listing = toolset.get_tools(ctx, max_wait) if isinstance(toolset, McpToolset) else toolset.get_tools(ctx)
        for name, tool in (await listing).items():
            known = tools[name].tool_def if name in tools else None
            if known is None or _is_stricter(tool.tool_def, known):
                copied = {field.name: getattr(tool, field.name) for field in fields(ToolsetTool)}
                tools[name] = _SourcedTool(**copied, source=toolset, original=tool)
            if rules := _approval_metadata(tool.tool_def, owner, known):
                winner = tools[name].tool_def
                tools[name].tool_def = replace(winner, metadata=(winner.metadata or {}) | rules)
    return tools


def _approval_metadata(tool: ToolDefinition, owner: ToolOwner, namesake: ToolDefinition | None) -> dict[str, Any]:
    """The metadata that holds the approval rules of a tool, its agent and an earlier tool with its name."""
    rule = rule_for_agent(tool, owner.approval).with_rules(ToolRule.of(namesake).approval if namesake else ())
    return ToolRule(approval=rule.approval).metadata


def _is_stricter(tool: ToolDefinition, other: ToolDefinition) -> bool:
    return ToolRule.of(tool).strictness > ToolRule.of(other).strictness


def _entry(tool: ToolDefinition, caller: Caller) -> CatalogueEntry:
    rule = ToolRule.of(tool)
    return CatalogueEntry(
        name=tool.name,
        description=tool.description,
        parameters=tool.parameters_json_schema,
        category=rule.category or "write",
        permission_level=rule.level,
        requires_approval=rule.may_ask,
        allowed=meets_level(caller, rule.level),
    )


def hide_behind_search(
    tools: Sequence[Tool[Any]], toolsets: Sequence[AbstractToolset[Any]], above: int | None
) -> tuple[Sequence[Tool[Any]], Sequence[AbstractToolset[Any]]]:
    """Keep the tools out of the prompt if there are more than `above`, so that the model finds them by search.

    A toolset's tools can be counted only during a run, so they may be hidden while the agent's own stay visible.
    """
    if above is None or any(tool.name == _SEARCH_TOOL for tool in tools):
        return tools, toolsets

    async def hide(ctx: RunContext[Any], offered: list[ToolDefinition]) -> list[ToolDefinition]:
        if len(tools) + len(offered) <= above or any(tool.name == _SEARCH_TOOL for tool in offered):
            return offered
        return [replace(tool, defer_loading=True) for tool in offered]

    if len(tools) > above:
        tools = [copy.copy(tool) for tool in tools]
        for tool in tools:
            tool.defer_loading = True
    return tools, [CombinedToolset(toolsets).prepared(hide)] if toolsets else []
