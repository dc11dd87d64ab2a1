"""The catalogue: every tool that a manifest declares, from which stored agents choose theirs."""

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
from agentpool.tools.policy import ToolRule, meets_level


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


class ToolCatalogue:
    """Tools by name. Among tools with the same name, functions win over toolsets, and then the strictest rule wins."""

    def __init__(
        self, tools: Iterable[Tool[Any]], toolsets: Sequence[AbstractToolset[Any]], model: Model | None
    ) -> None:
        """`model` is never called. pydantic-ai needs one in the context with which toolsets are listed."""
        self._toolsets = toolsets
        self._model = model
        self._tools: dict[str, Tool[Any]] = {}
        for tool in tools:
            known, metadata = self._tools.get(tool.name), tool.metadata or {}
            if metadata.get("kind") == "delegate" or "delegation" in metadata:
                continue  # these reach only their own agent's delegates
            if known is None or _is_stricter(tool.tool_def, known.tool_def):
                self._tools[tool.name] = tool

    async def entries(self, caller: Caller) -> list[CatalogueEntry]:
        """All tools, sorted by name, without those of MCP servers that are down."""
        listed: dict[str, _SourcedTool] = {}
        if self._toolsets and self._model:
            listed = await _list_tools(self._toolsets, RunContext(deps=None, model=self._model, usage=RunUsage()))
        definitions = {name: tool.tool_def for name, tool in (listed | self._tools).items()}
        return [_entry(definitions[name], caller) for name in sorted(definitions)]

    def choose(self, names: Iterable[str]) -> tuple[list[Tool[Any]], list[AbstractToolset[Any]]]:
        """The tools and toolsets for an agent with only these tools. Its runs fail while a required tool is missing."""
        chosen = list(dict.fromkeys(names))
        in_toolsets = [name for name in chosen if name not in self._tools]
        tools = [self._tools[name] for name in chosen if name in self._tools]
        return tools, [_ChosenTools(self._toolsets, in_toolsets)] if in_toolsets else []


@dataclass(kw_only=True)
class _SourcedTool(ToolsetTool[Any]):
    source: AbstractToolset[Any]
    original: ToolsetTool[Any]


class _ChosenTools(AbstractToolset[Any]):
    """Some of the tools of toolsets that other agents keep open."""

    def __init__(self, toolsets: Sequence[AbstractToolset[Any]], names: Collection[str]) -> None:
        self._toolsets = toolsets
        self._names = names
        self._mcp = [toolset for toolset in toolsets if isinstance(toolset, McpToolset)]

    @property
    def id(self) -> None:
        return None

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await _list_tools(self._toolsets, ctx)
        if missing := [name for name in self._names if name not in tools]:
            for toolset in self._mcp:
                await toolset.require_servers(missing)
            tools = await _list_tools(self._toolsets, ctx)
        removed = [name for name in missing if name not in tools and not any(t.may_be_down(name) for t in self._mcp)]
        if removed:
            raise RunError(f"The catalogue lacks {', '.join(removed)}: it was removed.", "misconfigured")
        return {name: tools[name] for name in self._names if name in tools}

    async def get_instructions(self, ctx: RunContext[Any]) -> list[str]:
        tools = await _list_tools(self._toolsets, ctx)
        texts: list[str] = []
        for toolset in self._mcp:
            texts += toolset.instructions([n for n in self._names if n not in tools or tools[n].source is toolset])
        return list(dict.fromkeys(texts))

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        assert isinstance(tool, _SourcedTool)
        return await tool.source.call_tool(name, tool_args, ctx, tool.original)


async def _list_tools(toolsets: Iterable[AbstractToolset[Any]], ctx: RunContext[Any]) -> dict[str, _SourcedTool]:
    tools: dict[str, _SourcedTool] = {}
    for toolset in toolsets:
        for name, tool in (await toolset.get_tools(ctx)).items():
            if name not in tools or _is_stricter(tool.tool_def, tools[name].tool_def):
                copied = {field.name: getattr(tool, field.name) for field in fields(ToolsetTool)}
                tools[name] = _SourcedTool(**copied, source=toolset, original=tool)
    return tools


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
        requires_approval=rule.asks,
        allowed=meets_level(caller, rule.level),
    )
