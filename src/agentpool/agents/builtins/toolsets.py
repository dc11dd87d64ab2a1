"""Builds the tools for a built-in toolset's entry in the manifest, and labels them with their rules."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic_ai import Tool

from agentpool.agents.builtins.code import CodeTools
from agentpool.agents.builtins.files import FileTools
from agentpool.agents.builtins.interaction import plan_tool, question_tool
from agentpool.agents.builtins.lookup import knowledge_tool, resource_tools, skill_tool, web_search_tool
from agentpool.agents.builtins.shell import shell_tool
from agentpool.agents.builtins.user_memory import user_memory_tools
from agentpool.extras import install_advice
from agentpool.manifest.knowledge import KnowledgeBaseConfig
from agentpool.manifest.tools import (
    BuiltinConfig,
    CodeConfig,
    FilesConfig,
    GatedConfig,
    KnowledgeToolConfig,
    OpenApiConfig,
    PlainToolsetConfig,
    SearchConfig,
    ShellConfig,
    SkillsConfig,
    UserMemoryConfig,
)
from agentpool.tools.functions import ToolSetupError
from agentpool.tools.policy import ConfirmMode, ToolRule, label
from agentpool.tools.resources import DEFAULT_SKILL_PATHS, SkillSource

_SINGLE_TOOLS = {"read": "read", "grep": "grep", "list_directory": "list"}
"""The toolset types that give just one of the file tools, with that tool's name."""


def builtin_tools(
    config: BuiltinConfig, manifest_folder: Path, bases: Mapping[str, KnowledgeBaseConfig], *, confirm: ConfirmMode
) -> list[Tool[Any]]:
    """Raises `ToolSetupError` if an extra is missing, or an OpenAPI document cannot be used."""
    if isinstance(config, OpenApiConfig):
        try:
            from agentpool.tools.openapi_tools import openapi_tools
        except ImportError as error:
            raise ToolSetupError(f"this toolset {install_advice('openapi')}") from error
        return openapi_tools(config, manifest_folder, confirm=confirm)
    tools = _create_tools(config, manifest_folder, bases)
    for tool in tools:
        kind = (tool.metadata or {})["kind"]
        asks = getattr(config, "requires_confirmation", False) and kind not in ("read", "search")
        rule = ToolRule.configured(config.approval if isinstance(config, GatedConfig) else None, asks=asks)
        rule = replace(rule, permission_level=config.permission_level)
        # A plan or a question only addresses the person who would approve it.
        label(tool, rule if kind in ("plan", "question") else rule.under(confirm))
    return tools


def skill_source(config: SkillsConfig, manifest_folder: Path) -> SkillSource:
    return SkillSource(DEFAULT_SKILL_PATHS if config.paths is None else config.paths, manifest_folder)


def _create_tools(
    config: FilesConfig
    | CodeConfig
    | SearchConfig
    | ShellConfig
    | SkillsConfig
    | KnowledgeToolConfig
    | UserMemoryConfig
    | PlainToolsetConfig,
    manifest_folder: Path,
    bases: Mapping[str, KnowledgeBaseConfig],
) -> list[Tool[Any]]:
    match config:
        case FilesConfig():
            files = FileTools(config.hidden, config.root)
            readers = [tool for tool in files.readers() if _SINGLE_TOOLS.get(config.type, tool.name) == tool.name]
            return readers + (files.writers() if config.changes_files else [])
        case CodeConfig():
            code = CodeTools(FileTools(config.hidden, config.root))
            return code.readers() + (code.writers() if config.changes_files else [])
        case SearchConfig():
            return [web_search_tool(config)]
        case ShellConfig():
            return [shell_tool(config)]
        case SkillsConfig():
            return [skill_tool(skill_source(config, manifest_folder))]
        case KnowledgeToolConfig():
            return [knowledge_tool(config, bases)]
        case UserMemoryConfig():
            return user_memory_tools(config)
        case PlainToolsetConfig(type="resources"):
            return resource_tools()
        case PlainToolsetConfig():
            return [plan_tool() if config.type == "plan" else question_tool()]
