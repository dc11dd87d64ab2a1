"""From a toolset's entry in the manifest to its tools."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pydantic_ai import Tool

from agentpool.manifest.builtins import BuiltinConfig, FilesConfig, PlainToolsetConfig, ShellConfig, SkillsConfig
from agentpool.manifest.openapi import OpenApiConfig
from agentpool.nodes.builtins.edits import Edits
from agentpool.nodes.builtins.files import Files
from agentpool.nodes.builtins.knowledge import resource_tools, skill_tool
from agentpool.nodes.builtins.plan import plan_tool
from agentpool.nodes.builtins.question import question_tool
from agentpool.nodes.builtins.shell import shell_tool
from agentpool.tools.functions import Confirm, needs_approval
from agentpool.tools.openapi import openapi_tools
from agentpool.tools.skills import DEFAULT_PATHS, Skills

_SINGLE_TOOLS = {"read": "read", "grep": "grep", "list_directory": "list"}


def builtin_tools(config: BuiltinConfig, folder: Path, *, confirm: Confirm) -> list[Tool[Any]]:
    """`folder` is the manifest's."""
    gated = needs_approval(
        confirm, marked=isinstance(config, FilesConfig | ShellConfig) and config.requires_confirmation
    )
    match config:
        case FilesConfig():
            return _file_tools(config, gate_reads=confirm == "always", gate_changes=gated)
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


def skills_of(config: SkillsConfig, folder: Path) -> Skills:
    return Skills([folder / path for path in (DEFAULT_PATHS if config.paths is None else config.paths)])


def _file_tools(config: FilesConfig, *, gate_reads: bool, gate_changes: bool) -> list[Tool[Any]]:
    files = Files(config)
    tools = _gate(files.tools(), gate_reads)
    if config.type in _SINGLE_TOOLS:
        return [tool for tool in tools if tool.name == _SINGLE_TOOLS[config.type]]
    return tools if config.read_only else [*tools, *Edits(files).tools(gated=gate_changes)]


def _gate(tools: list[Tool[Any]], gated: bool) -> list[Tool[Any]]:
    for tool in tools:
        tool.requires_approval = gated
    return tools
