"""From a toolset's entry in the manifest to its tools."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pydantic_ai import Tool

from agentpool.agents.builtins.code import CodeTools
from agentpool.agents.builtins.files import EditTools, FileTools
from agentpool.agents.builtins.interaction import plan_tool, question_tool
from agentpool.agents.builtins.lookup import resource_tools, search_tool, skill_tool
from agentpool.agents.builtins.shell import shell_tool
from agentpool.manifest.tools import (
    BuiltinConfig,
    CodeConfig,
    FilesConfig,
    OpenApiConfig,
    PlainToolsetConfig,
    SearchConfig,
    ShellConfig,
    SkillsConfig,
)
from agentpool.tools.functions import Confirm, needs_approval
from agentpool.tools.openapi import openapi_tools
from agentpool.tools.resources import DEFAULT_PATHS, SkillSource

_SINGLE_TOOLS = {"read": "read", "grep": "grep", "list_directory": "list"}


def builtin_tools(config: BuiltinConfig, folder: Path, *, confirm: Confirm) -> list[Tool[Any]]:
    """`folder` is the manifest's."""
    always = confirm == "always"
    gated = needs_approval(confirm, marked=getattr(config, "requires_confirmation", False))
    match config:
        case FilesConfig():
            files = FileTools(config.hidden, config.root)
            tools = [tool for tool in files.tools() if _SINGLE_TOOLS.get(config.type, tool.name) == tool.name]
            tools = _gate(tools, always) + (EditTools(files).tools(gated=gated) if config.changes_files else [])
            return _rooted(tools, config.root)
        case CodeConfig():
            code = CodeTools(FileTools(config.hidden, config.root))
            tools = _gate(code.readers(), always) + ([code.formatter(gated=gated)] if config.changes_files else [])
            return _rooted(tools, config.root)
        case SearchConfig():
            return _gate([search_tool(config)], gated)
        case ShellConfig():
            return _gate([shell_tool(config)], gated)
        case SkillsConfig():
            return _gate([skill_tool(skills_of(config, folder))], gated)
        case OpenApiConfig():
            return openapi_tools(config, folder, confirm=confirm)
        case PlainToolsetConfig(type="resources"):
            return _gate(resource_tools(), gated)
        case PlainToolsetConfig():  # these only talk to the person who would approve them
            return [plan_tool() if config.type == "plan" else question_tool()]


def skills_of(config: SkillsConfig, folder: Path) -> SkillSource:
    return SkillSource(DEFAULT_PATHS if config.paths is None else config.paths, folder)


def _rooted(tools: list[Tool[Any]], root: Path | None) -> list[Tool[Any]]:
    """Say where their path arguments start, for the paths that clients are shown."""
    for tool in tools if root else ():
        tool.metadata = {**(tool.metadata or {}), "root": str(root)}
    return tools


def _gate(tools: list[Tool[Any]], gated: bool) -> list[Tool[Any]]:
    for tool in tools:
        tool.requires_approval = gated
    return tools
