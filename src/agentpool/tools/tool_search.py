"""Keeps a large set of tools out of the prompt. The model gets `search_tools`, and then the tools that it finds."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai import RunContext, Tool, ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, CombinedToolset

_SEARCH_TOOL = "search_tools"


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
