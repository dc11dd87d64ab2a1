"""Keeps a large set of tools out of the prompt. The model gets `search_tools`, and then the tools that it finds."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai import RunContext, Tool, ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, CombinedToolset

SEARCH_TOOL = "search_tools"


def searchable(
    tools: Sequence[Tool[Any]], toolsets: Sequence[AbstractToolset[Any]], above: int | None
) -> tuple[Sequence[Tool[Any]], Sequence[AbstractToolset[Any]]]:
    """The same tools, hidden if they are more than `above`. Those of toolsets go first, as they are counted late."""
    if above is None or any(tool.name == SEARCH_TOOL for tool in tools):
        return tools, toolsets

    async def hide(ctx: RunContext[Any], offered: list[ToolDefinition]) -> list[ToolDefinition]:
        if len(tools) + len(offered) <= above or any(tool.name == SEARCH_TOOL for tool in offered):
            return offered
        return [replace(tool, defer_loading=True) for tool in offered]

    own = [_hidden(tool) for tool in tools] if len(tools) > above else tools
    return own, [CombinedToolset(toolsets).prepared(hide)] if toolsets else []


def _hidden(tool: Tool[Any]) -> Tool[Any]:
    hidden = copy.copy(tool)
    hidden.defer_loading = True
    return hidden
