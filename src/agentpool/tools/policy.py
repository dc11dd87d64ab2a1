"""The tool policy: `decide` answers whether a call is allowed, needs an approval, or is denied.

Toolsets and builders decide nothing. They `label` each tool with a `ToolRule`, which travels in the tool's
definition. A client's own tools have no rule, because the client runs them.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, get_args

from pydantic_ai import RunContext, Tool, ToolDefinition
from pydantic_ai.toolsets import AbstractToolset

from agentpool.interrupts import grant_of
from agentpool.manifest.values import Category, PermissionLevel
from agentpool.messages import ToolCall
from agentpool.requests import Caller

LEVELS: tuple[PermissionLevel, ...] = get_args(PermissionLevel)
"""From the lowest to the highest."""

ConfirmMode = Literal["always", "never", "per_tool"]
"""An agent's `requires_tool_confirmation`."""

tool_caller: ContextVar[Caller | None] = ContextVar("tool_caller", default=None)
"""The caller for whom the running tool acts."""

_CATEGORIES: tuple[Category, ...] = get_args(Category)
_READ_ONLY_KINDS = ("read", "search", "plan", "question", "delegate")  # a delegate's tools have their own rules
_DEFAULT_LEVELS: Mapping[Category | None, PermissionLevel] = {"read_only": "basic", "admin": "admin"}


@dataclass(frozen=True, slots=True)
class Allow:
    """The call runs without an approval."""


@dataclass(frozen=True, slots=True)
class Ask:
    """The call runs once it is approved, by someone with `approver_role` if that is set."""

    approver_role: str | None = None


@dataclass(frozen=True, slots=True)
class Deny:
    """The call does not run, and no one is asked. The model is given the reason."""

    reason: str


Verdict = Allow | Ask | Deny


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolRule:
    """Who may call a tool, and whether its calls need an approval."""

    asks: bool = False
    approver_role: str | None = None
    category: Category | None = None
    permission_level: PermissionLevel | None = None
    """None stands for the category's default."""
    denial: str | None = None
    """If set, every call is denied for this reason."""

    @classmethod
    def of(cls, tool: ToolDefinition) -> Self:
        """The rule that a tool was labelled with, by `label` or by its author. A tool without one may write."""
        metadata = tool.metadata or {}
        category = metadata.get("category")
        if category not in _CATEGORIES:
            only_reads = metadata.get("kind") in _READ_ONLY_KINDS or tool.tool_kind == "tool-search"
            category = "read_only" if only_reads else "write"
        return cls(
            asks=tool.kind == "unapproved",
            approver_role=metadata.get("approver_role"),
            category=category,
            permission_level=metadata.get("permission_level"),
        )

    @property
    def level(self) -> PermissionLevel:
        """The lowest permission level that may call the tool."""
        level = self.permission_level or _DEFAULT_LEVELS.get(self.category, "standard")
        return level if level in LEVELS else "admin"  # a misspelt level must not open a tool

    @property
    def strictness(self) -> tuple[int, bool, bool]:
        """A sort key, by which the stricter rule is the greater."""
        return LEVELS.index(self.level), self.approver_role is not None, self.asks

    @property
    def metadata(self) -> dict[str, Any]:
        """The entries in a tool's metadata that `of` reads back."""
        keys = ("approver_role", "category", "permission_level")
        return {key: value for key in keys if (value := getattr(self, key))}

    def under(self, mode: ConfirmMode, *, tool_asks_itself: bool = False) -> Self:
        """The rule for an agent with this mode. With a role it asks in every mode, unless the tool asks by itself."""
        asks = self.asks if mode == "per_tool" else mode == "always"
        return replace(self, asks=asks or bool(self.approver_role and not tool_asks_itself))

    def after_raise(self, tool: str, metadata: Mapping[str, Any] | None) -> Self:
        """The rule for a call that raised `ApprovalRequired`. A role in its metadata replaces the tool's."""
        if not metadata or "approver_role" not in metadata:
            return replace(self, asks=True)
        if (role := metadata["approver_role"]) and isinstance(role, str):
            return replace(self, asks=True, approver_role=role)
        return replace(self, denial=f"{tool} cannot be approved: its approver_role {role!r} is not the name of a role.")


EXTERNAL_RULE = ToolRule(asks=True, permission_level="basic")
"""For a permission request from an agent that runs its own tools: an ACP program, a remote agent or Python code."""


def decide(rule: ToolRule, call: ToolCall, caller: Caller, *, agent: str, grants: Collection[str]) -> Verdict:
    """The verdict on an agent's tool call. `grants` are the session's answers of "allow for this session"."""
    if not meets_level(caller, rule.level):
        return Deny(f"{call.name} needs the permission level {rule.level}, which {caller.user} does not have.")
    if rule.denial:
        return Deny(rule.denial)
    if rule.asks and grant_of(agent, call.name, rule.approver_role) not in grants:
        return Ask(rule.approver_role)
    return Allow()


def meets_level(caller: Caller, level: PermissionLevel) -> bool:
    """Whether the caller has this permission level. A caller is standard, unless it has the role admin or basic."""
    return caller.is_admin or level == "basic" or (level == "standard" and "basic" not in caller.roles)


def label(tool: Tool[Any], rule: ToolRule) -> Tool[Any]:
    """Give a tool a rule, in place. What the rule leaves unset stays as the tool's author wrote it."""
    tool.requires_approval = rule.asks
    if metadata := rule.metadata:
        tool.metadata = {**(tool.metadata or {}), **metadata}
    return tool


def label_all_asking(toolset: AbstractToolset[Any], exempt: Collection[str] = ()) -> AbstractToolset[Any]:
    """Apply the mode `always` to a toolset whose tools are not known in advance."""

    def relabel(_: RunContext[Any], tools: list[ToolDefinition]) -> list[ToolDefinition]:
        return [replace(t, kind="unapproved") if t.kind == "function" and t.name not in exempt else t for t in tools]

    return toolset.prepared(relabel)
