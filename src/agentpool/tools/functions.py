"""Python functions as tools.

Tool names that every provider accepts.
"""

from __future__ import annotations

import copy
import hashlib
import inspect
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

from pydantic_ai import Tool

from agentpool.errors import AgentPoolError
from agentpool.manifest import FunctionToolConfig, ImportFailed, import_object
from agentpool.tools.policy import label

_MAX_LENGTH = 64


@dataclass(frozen=True, slots=True)
class ToolOrigin:
    server: str
    """Tells the server from the agent's other servers, and is the same after a restart."""
    server_name: str | None
    tool: str


def is_valid_name(name: str) -> bool:
    return name == _clean(name) and 0 < len(name) <= _MAX_LENGTH


def assign_names(origins: Sequence[ToolOrigin], taken: Collection[str]) -> list[str]:
    """A distinct name for each tool, which does not depend on their order.

    When two servers offer one name neither keeps it, so that a stored call never reaches the other's tool.
    """
    exact = Counter(origin.tool for origin in origins)
    cleaned = Counter(_clean(origin.tool) for origin in origins)

    def name_for(origin: ToolOrigin) -> str:
        name = _clean(origin.tool)
        rivals = exact if name == origin.tool else cleaned
        if rivals[name] == 1 and name not in taken and is_valid_name(name):
            return name
        prefix = f"{_clean(origin.server_name)}_" if origin.server_name else ""
        suffix = "_" + hashlib.sha256(repr((origin.server, origin.tool)).encode()).hexdigest()[:8]
        return (prefix + name)[: _MAX_LENGTH - len(suffix)] + suffix

    return [name_for(origin) for origin in origins]


def _clean(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


Confirm = Literal["always", "never", "per_tool"]


class ToolSetupError(AgentPoolError):
    """An import path gives no usable tool. The message is one line."""


def needs_approval(confirm: Confirm, *, marked: bool) -> bool:
    return marked if confirm == "per_tool" else confirm == "always"


def function_tool(config: FunctionToolConfig, folder: Path, *, confirm: Confirm) -> Tool[Any]:
    """The function, or the ready `Tool`, that `config` names.

    Raises:
        ToolSetupError: It cannot be imported, or cannot be a tool.
    """
    tool = _load(config, folder)
    tool.name = config.name or tool.name
    if not is_valid_name(tool.name):
        raise ToolSetupError(f"'{config.import_path}' is called '{tool.name}', which models refuse; give it a name")
    tool.description = config.description or tool.description
    tool.requires_approval = needs_approval(confirm, marked=config.requires_confirmation or tool.requires_approval)
    if config.idempotent:
        tool.metadata = {**(tool.metadata or {}), "idempotent": True}
    if config.approver_role:  # whatever `confirm` says
        opted_out = "requires_confirmation" in config.model_fields_set and not config.requires_confirmation
        # Only a tool that takes its context can see `tool_call_approved`, and so ask by raising `ApprovalRequired`.
        tool.requires_approval = tool.requires_approval or not (opted_out and tool.takes_ctx)
        tool.metadata = {**(tool.metadata or {}), "approver_role": config.approver_role}
    return label(tool, config.category, config.permission_level)


def _load(config: FunctionToolConfig, folder: Path) -> Tool[Any]:
    path = config.import_path
    try:
        found = import_object(path, folder)
    except ImportFailed as error:
        raise ToolSetupError(" ".join(str(error).split())) from error
    if isinstance(found, Tool):
        # Several agents may use it, each with a policy of its own.
        return copy.copy(cast("Tool[Any]", found))
    if inspect.isclass(found) or not callable(found):
        what = "a class" if inspect.isclass(found) else f"of type {type(found).__name__}"
        raise ToolSetupError(f"'{path}' is {what}; a tool must be a function or a pydantic_ai.Tool")
    try:
        return Tool[Any](found, name=config.name or getattr(found, "__name__", path.replace(":", ".").split(".")[-1]))
    except Exception as error:  # reading a signature evaluates the user's annotations, which may raise anything
        reason = " ".join(str(error).split()).partition(". ")[0]
        raise ToolSetupError(f"'{path}' cannot be a tool; check its parameters' types: {reason}") from error
