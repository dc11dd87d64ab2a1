"""A tool's category and permission level. They travel in its definition's metadata."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, get_args

from pydantic_ai import Tool, ToolDefinition

from agentpool.manifest.values import Category, PermissionLevel
from agentpool.requests import Caller

if TYPE_CHECKING:
    from mcp_types import Tool as McpTool

LEVELS: tuple[PermissionLevel, ...] = get_args(PermissionLevel)

_HARMLESS_KINDS = ("read", "search", "plan", "question", "delegate")  # a delegate's own tools are checked in turn
_DEFAULT_LEVELS: Mapping[Category, PermissionLevel] = {"read_only": "basic", "admin": "admin"}


def label(tool: Tool[Any], category: Category | None, level: PermissionLevel | None) -> Tool[Any]:
    """Put what the manifest says above what the tool says of itself."""
    if given := {key: value for key, value in (("category", category), ("permission_level", level)) if value}:
        tool.metadata = {**(tool.metadata or {}), **given}
    return tool


def category_of(tool: ToolDefinition) -> Category:
    """A tool of which nothing is known may write."""
    metadata = tool.metadata or {}
    if (category := metadata.get("category", "")) in get_args(Category):
        return category
    return "read_only" if metadata.get("kind") in _HARMLESS_KINDS or tool.tool_kind == "tool-search" else "write"


def level_for(category: Category | None, level: PermissionLevel | None) -> PermissionLevel:
    return level or _DEFAULT_LEVELS.get(category or "write", "standard")


def level_of(tool: ToolDefinition) -> PermissionLevel:
    level = level_for(category_of(tool), (tool.metadata or {}).get("permission_level"))
    return level if level in LEVELS else "admin"  # a misspelt level must not open a tool


def reaches(caller: Caller, level: PermissionLevel) -> bool:
    """A caller is standard, unless its roles say admin or basic."""
    return caller.is_admin or level == "basic" or (level == "standard" and "basic" not in caller.roles)


def refusal(caller: Caller, tool: ToolDefinition) -> str | None:
    """Why the tool does not run for this caller, or None if it does."""
    if reaches(caller, level := level_of(tool)):
        return None
    return f"{tool.name} needs the permission level {level}, which {caller.user} does not have."


def is_destructive(tool: McpTool) -> bool:
    return bool(tool.annotations and tool.annotations.destructive_hint)
