"""Every tool that a manifest declares, under one name each."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from pydantic_ai import RunContext, Tool, ToolDefinition
from pydantic_ai.models import Model
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
from pydantic_ai.usage import RunUsage

from agentpool.errors import RunError
from agentpool.manifest.values import Category, PermissionLevel
from agentpool.requests import Caller
from agentpool.tools.mcp import McpToolset
from agentpool.tools.policy import LEVELS, category_of, level_of, reaches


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


@dataclass(frozen=True, slots=True)
class CatalogueSource:
    """The tools of one agent."""

    tools: Sequence[Tool[Any]]
    toolsets: Sequence[AbstractToolset[Any]]
    model: Model


class ToolCatalogue:
    """Of tools that share a name it holds the first of the most guarded. A function goes before a toolset."""

    def __init__(self, sources: Sequence[CatalogueSource]) -> None:
        self._sources = sources
        self._toolsets = [toolset for source in sources for toolset in source.toolsets]
        self._tools: dict[str, Tool[Any]] = {}
        for tool in (tool for source in sources for tool in source.tools):
            known, metadata = self._tools.get(tool.name), tool.metadata or {}
            # Those lead to their own agent's delegates.
            delegates = metadata.get("kind") == "delegate" or "delegation" in metadata
            if not delegates and (known is None or _guard(tool.tool_def) > _guard(known.tool_def)):
                self._tools[tool.name] = tool

    async def entries(self, caller: Caller) -> list[CatalogueEntry]:
        """In the order of their names. An MCP server that is down adds none."""
        found: dict[str, ToolDefinition] = {}
        if self._toolsets:
            ctx = RunContext(deps=None, model=self._sources[0].model, usage=RunUsage())
            found = {name: tool.tool_def for name, tool in (await _offers(self._toolsets, ctx)).items()}
        found |= {name: tool.tool_def for name, tool in self._tools.items()}
        return [_entry(found[name], caller) for name in sorted(found)]

    def choose(self, names: Iterable[str]) -> tuple[list[Tool[Any]], list[AbstractToolset[Any]]]:
        """The tools and toolsets for an agent that has only these. Its runs fail while a required one is missing."""
        chosen = list(dict.fromkeys(names))
        rest = [name for name in chosen if name not in self._tools]
        tools = [self._tools[name] for name in chosen if name in self._tools]
        return tools, [_Selection(self._toolsets, rest)] if rest else []


@dataclass(kw_only=True)
class _Offer(ToolsetTool[Any]):
    source: AbstractToolset[Any]
    original: ToolsetTool[Any]


class _Selection(AbstractToolset[Any]):
    """Some tools of toolsets that other agents hold open."""

    def __init__(self, toolsets: Sequence[AbstractToolset[Any]], names: Collection[str]) -> None:
        self._toolsets = toolsets
        self._names = names
        self._mcp = [toolset for toolset in toolsets if isinstance(toolset, McpToolset)]

    @property
    def id(self) -> None:
        return None

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        offers = await _offers(self._toolsets, ctx)
        if missing := [name for name in self._names if name not in offers]:
            for toolset in self._mcp:
                await toolset.require(missing)
            offers = await _offers(self._toolsets, ctx)
        missing = [name for name in missing if name not in offers]
        if removed := ", ".join(name for name in missing if not any(each.is_missing(name) for each in self._mcp)):
            raise RunError(f"The catalogue lacks {removed}: it was removed.", "misconfigured")
        return {name: offers[name] for name in self._names if name in offers}

    async def get_instructions(self, ctx: RunContext[Any]) -> list[str]:
        offers = await _offers(self._toolsets, ctx)
        texts: list[str] = []
        for toolset in self._mcp:
            texts += toolset.instructions([n for n in self._names if n not in offers or offers[n].source is toolset])
        return list(dict.fromkeys(texts))

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        assert isinstance(tool, _Offer)
        return await tool.source.call_tool(name, tool_args, ctx, tool.original)


async def _offers(toolsets: Iterable[AbstractToolset[Any]], ctx: RunContext[Any]) -> dict[str, _Offer]:
    offers: dict[str, _Offer] = {}
    for toolset in toolsets:
        for name, tool in (await toolset.get_tools(ctx)).items():
            if name not in offers or _guard(tool.tool_def) > _guard(offers[name].tool_def):
                same = {field.name: getattr(tool, field.name) for field in fields(ToolsetTool)}
                offers[name] = _Offer(**same, source=toolset, original=tool)
    return offers


def _guard(tool: ToolDefinition) -> tuple[int, bool, bool]:
    return LEVELS.index(level_of(tool)), "approver_role" in (tool.metadata or {}), tool.kind == "unapproved"


def _entry(tool: ToolDefinition, caller: Caller) -> CatalogueEntry:
    return CatalogueEntry(
        name=tool.name,
        description=tool.description,
        parameters=tool.parameters_json_schema,
        category=category_of(tool),
        permission_level=level_of(tool),
        requires_approval=tool.kind == "unapproved",
        allowed=reaches(caller, level_of(tool)),
    )
