"""Python functions as tools, and the rules for tool names, which every source of tools follows."""

from __future__ import annotations

import copy
import hashlib
import inspect
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from pydantic_ai import Tool
from pydantic_core import SchemaValidator, core_schema

from agentpool.errors import AgentPoolError
from agentpool.manifest import FunctionToolConfig, ImportFailed, import_object
from agentpool.tools.policy import ConfirmMode, ToolRule, label

ANY_ARGUMENTS = SchemaValidator(core_schema.dict_schema(core_schema.str_schema()))
"""For a tool whose arguments are checked elsewhere, against its JSON Schema."""

_MAX_NAME_LENGTH = 64


class ToolSetupError(AgentPoolError):
    """A tool's entry in the manifest gives no usable tool. The message is one line."""


def function_tool(config: FunctionToolConfig, folder: Path, *, confirm: ConfirmMode) -> Tool[Any]:
    """Import the function or `Tool` that `config` names. Raises `ToolSetupError` if it cannot be a tool."""
    tool = _import_tool(config, folder)
    tool.name = config.name or tool.name
    if not _is_valid_name(tool.name):
        raise ToolSetupError(f"'{config.import_path}' is called '{tool.name}', which models refuse; give it a name")
    tool.description = config.description or tool.description
    if config.idempotent:
        tool.metadata = {**(tool.metadata or {}), "idempotent": True}
    rule = ToolRule.configured(config.approval, asks=config.requires_confirmation, approver_role=config.approver_role)
    rule = replace(
        rule,
        asks=rule.asks or tool.requires_approval,
        category=config.category,
        permission_level=config.permission_level,
    )
    opted_out = "requires_confirmation" in config.model_fields_set and not config.requires_confirmation
    # Only a tool that takes its context can see `tool_call_approved`, and so ask by raising `ApprovalRequired`.
    return label(tool, rule.under(confirm, tool_asks_itself=opted_out and tool.takes_ctx))


def _import_tool(config: FunctionToolConfig, folder: Path) -> Tool[Any]:
    path = config.import_path
    try:
        found = import_object(path, folder)
    except ImportFailed as error:
        raise ToolSetupError(" ".join(str(error).split())) from error
    if isinstance(found, Tool):
        return copy.copy(cast("Tool[Any]", found))  # several agents may use it, each with its own rule
    if inspect.isclass(found) or not callable(found):
        what = "a class" if inspect.isclass(found) else f"of type {type(found).__name__}"
        raise ToolSetupError(f"'{path}' is {what}; a tool must be a function or a pydantic_ai.Tool")
    try:
        return Tool[Any](found, name=config.name or getattr(found, "__name__", path.replace(":", ".").split(".")[-1]))
    except Exception as error:  # reading a signature evaluates the user's annotations, which may raise anything
        reason = " ".join(str(error).split()).partition(". ")[0]
        raise ToolSetupError(f"'{path}' cannot be a tool; check its parameters' types: {reason}") from error


@dataclass(frozen=True, slots=True)
class ToolOrigin:
    """A tool as its server names it."""

    server: str
    """Unique among the agent's servers, and the same after a restart."""
    server_name: str | None
    tool: str


def assign_names(origins: Sequence[ToolOrigin], taken: Collection[str]) -> list[str]:
    """Give each tool a distinct name that every provider accepts, whatever the order of the tools.

    When two servers offer the same name neither keeps it, so that a stored call never reaches the wrong server.
    """
    exact_counts = Counter(origin.tool for origin in origins)
    sanitized_counts = Counter(_sanitize(origin.tool) for origin in origins)

    def name_for(origin: ToolOrigin) -> str:
        name = _sanitize(origin.tool)
        counts = exact_counts if name == origin.tool else sanitized_counts
        if counts[name] == 1 and name not in taken and _is_valid_name(name):
            return name
        prefix = f"{_sanitize(origin.server_name)}_" if origin.server_name else ""
        suffix = "_" + hashlib.sha256(repr((origin.server, origin.tool)).encode()).hexdigest()[:8]
        return (prefix + name)[: _MAX_NAME_LENGTH - len(suffix)] + suffix

    return [name_for(origin) for origin in origins]


def _is_valid_name(name: str) -> bool:
    return name == _sanitize(name) and 0 < len(name) <= _MAX_NAME_LENGTH


def _sanitize(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)
