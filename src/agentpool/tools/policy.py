"""The tool policy: `decide` answers whether a call is allowed, needs an approval, or is denied.

Toolsets and builders decide nothing. They `label` each tool with a `ToolRule`, which travels in the tool's
definition. A client's own tools have no rule, because the client runs them.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, Field
from pydantic_ai import RunContext, Tool, ToolDefinition
from pydantic_ai.toolsets import AbstractToolset

from agentpool.interrupts import grant_of
from agentpool.manifest.approvals import ApprovalRuleConfig, ApprovalRules
from agentpool.manifest.values import Category, PermissionLevel
from agentpool.messages import ToolCall
from agentpool.requests import Caller

logger = logging.getLogger(__name__)

LEVELS: tuple[PermissionLevel, ...] = get_args(PermissionLevel)
"""From the lowest to the highest."""

ConfirmMode = Literal["always", "never", "per_tool"]
"""An agent's `requires_tool_confirmation`."""

tool_caller: ContextVar[Caller | None] = ContextVar("tool_caller", default=None)
"""The caller for whom the running tool acts."""

_CATEGORIES: tuple[Category, ...] = get_args(Category)
_READ_ONLY_KINDS = ("read", "search", "plan", "question", "delegate")  # a delegate's tools have their own rules
_DEFAULT_LEVELS: Mapping[Category | None, PermissionLevel] = {"read_only": "basic", "admin": "admin"}
_PLAIN_KEYS = ("approver_role", "category", "permission_level")
_UNTRACED_KEYS = ("approval", "floor")
_NOT_EVALUATED = "A rule could not be evaluated for this call."


@dataclass(frozen=True, slots=True)
class Allow:
    """The call runs without an approval."""


@dataclass(frozen=True, slots=True)
class Ask:
    """The call runs once it is approved, by someone with `approver_role` if that is set."""

    approver_role: str | None = None
    reason: str | None = None
    """Shown to the approver."""
    when: str | None = None
    """The condition of the rule that asks."""
    grantable: bool = True
    """Whether the approver may allow such calls for the rest of the session."""

    def grant(self, agent: str, tool: str) -> str | None:
        """The session's grant that answers this question in advance."""
        return grant_of(agent, tool, self.approver_role, self.when) if self.grantable else None

    def is_answered_by(self, role: str | None) -> bool:
        """Whether an approval that needed this role is enough."""
        return self.approver_role in (None, role)


@dataclass(frozen=True, slots=True)
class Deny:
    """The call does not run, and no one is asked. The model is given the reason."""

    reason: str
    when: str | None = None
    """The condition of the rule that denies."""


Verdict = Allow | Ask | Deny

Floor = Callable[[Mapping[str, Any]], Ask | None]
"""Maps a call's arguments to an approval that the call needs whatever the rules, the mode and the grants say."""


class _Untraced(BaseModel):
    """Holds a value in a tool's metadata. Traces export the metadata as JSON, and get an empty object for this."""

    value: Any = Field(exclude=True)


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolRule:
    """Who may call a tool, and which of its calls need an approval."""

    asks: bool = False
    """Every call needs an approval."""
    approver_role: str | None = None
    approval: tuple[ApprovalRules, ...] = ()
    """Lists of rules, such as the tool's and its agent's. A call must pass each list."""
    floor: Floor | None = field(default=None, compare=False)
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
        untraced = {key: held.value for key in _UNTRACED_KEYS if isinstance(held := metadata.get(key), _Untraced)}
        return cls(
            asks=tool.kind == "unapproved",
            approver_role=metadata.get("approver_role"),
            category=category,
            permission_level=metadata.get("permission_level"),
            **untraced,
        )

    @classmethod
    def configured(cls, rules: ApprovalRules | None, *, asks: bool = False, approver_role: str | None = None) -> Self:
        """The rule for an entry of the manifest. With `rules`, the role is that of the rules which name none."""
        if rules is None:
            return cls(asks=asks, approver_role=approver_role)
        if not rules or rules[-1].when is not None:
            rules = (*rules, ApprovalRuleConfig(then="ask"))
        default = {"role": approver_role}
        return cls(approval=(tuple(r.model_copy(update=default) if _asks_anyone(r) else r for r in rules),))

    @property
    def level(self) -> PermissionLevel:
        """The lowest permission level that may call the tool."""
        level = self.permission_level or _DEFAULT_LEVELS.get(self.category, "standard")
        return level if level in LEVELS else "admin"  # a misspelt level must not open a tool

    @property
    def reads_arguments(self) -> bool:
        """Whether the verdict may depend on a call's arguments."""
        return bool(self.approval or self.floor)

    @property
    def may_ask(self) -> bool:
        """Whether the manifest makes any of the tool's calls need an approval."""
        return self.asks or any(rule.then == "ask" for rules in self.approval for rule in rules)

    @property
    def strictness(self) -> tuple[int, bool, bool]:
        """A sort key, by which the stricter rule is the greater. It leaves out `approval`, which has no order."""
        return LEVELS.index(self.level), self.approver_role is not None, self.asks

    @property
    def metadata(self) -> dict[str, Any]:
        """The entries in a tool's metadata that `of` reads back."""
        plain = {key: value for key in _PLAIN_KEYS if (value := getattr(self, key))}
        return plain | {key: _Untraced(value=value) for key in _UNTRACED_KEYS if (value := getattr(self, key))}

    def with_rules(self, lists: Sequence[ApprovalRules]) -> Self:
        """The rule for a tool whose calls must also pass these lists."""
        added = [rules for rules in lists if rules not in self.approval]
        return replace(self, approval=(*self.approval, *added)) if added else self

    def under(self, mode: ConfirmMode, *, tool_asks_itself: bool = False) -> Self:
        """The rule for an agent with this mode. With a role it asks in every mode, unless the tool asks by itself."""
        asks, approval = self.asks if mode == "per_tool" else mode == "always", self.approval
        if mode == "never":
            allow = {"then": "allow"}
            approval = tuple(tuple(r.model_copy(update=allow) if _asks_anyone(r) else r for r in rs) for rs in approval)
        return replace(self, asks=asks or bool(self.approver_role and not tool_asks_itself), approval=approval)

    def after_raise(self, tool: str, metadata: Mapping[str, Any] | None) -> Self:
        """The rule for a call that raised `ApprovalRequired`. A role in its metadata replaces the tool's."""
        if not metadata or "approver_role" not in metadata:
            return replace(self, asks=True)
        if (role := metadata["approver_role"]) and isinstance(role, str):
            return replace(self, asks=True, approver_role=role)
        return replace(self, denial=f"{tool} cannot be approved: its approver_role {role!r} is not the name of a role.")


EXTERNAL_RULE = ToolRule(asks=True, permission_level="basic")
"""For a permission request from an agent that runs its own tools: an ACP program, a remote agent or Python code."""


def decide(
    rule: ToolRule,
    call: ToolCall,
    caller: Caller,
    *,
    agent: str,
    grants: Collection[str],
    approved_by: Collection[str | None] = (),
) -> Verdict:
    """The verdict on an agent's tool call. A call that needs several roles asks for one after another.

    Args:
        call: With the arguments that will run.
        grants: The session's answers of "allow for this session".
        approved_by: For each approval that was given for these very arguments, the role that it needed, or None.
    """
    if not meets_level(caller, rule.level):
        return Deny(f"{call.name} needs the permission level {rule.level}, which {caller.user} does not have.")
    if rule.denial:
        return Deny(rule.denial)
    asks: list[Ask] = []
    for rules in rule.approval:
        if isinstance(verdict := _apply_rules(rules, call, caller, agent), Deny):
            return verdict
        asks += [verdict] if isinstance(verdict, Ask) else []
    if rule.asks and (rule.approver_role or not asks):  # any other approval of the call would also answer this one
        asks.append(Ask(rule.approver_role))
    if rule.floor and (floor := rule.floor(call.arguments)):
        asks.append(replace(floor, grantable=False))
    asks = [ask for ask in asks if ask.grant(agent, call.name) not in grants]
    asks = [ask for ask in asks if not any(map(ask.is_answered_by, approved_by))]
    return _next_question(asks) if asks else Allow()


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


def rule_for_agent(tool: ToolDefinition, agent_rules: Sequence[ApprovalRules]) -> ToolRule:
    """A tool's rule with its agent's rules. A client's tools, plans, questions and tool search are exempt."""
    is_exempt = (
        tool.kind == "external"
        or (tool.metadata or {}).get("kind") in ("plan", "question")
        or tool.tool_kind == "tool-search"
    )
    return ToolRule.of(tool).with_rules(() if is_exempt else agent_rules)


def _asks_anyone(rule: ApprovalRuleConfig) -> bool:
    return rule.then == "ask" and rule.role is None


def _apply_rules(rules: ApprovalRules, call: ToolCall, caller: Caller, agent: str) -> Verdict:
    """The verdict of the first rule that holds."""
    who = {"user": caller.user, "workspace": caller.workspace, "roles": list(caller.roles)}
    variables = {"tool": call.name, "args": call.arguments, "caller": who, "agent": agent}
    for rule in rules:
        if (holds := rule.when is None or _evaluate(rule.when, variables)) is None:
            return Ask(_strictest_role(rules), _NOT_EVALUATED, rule.when, grantable=False)
        if holds and rule.then == "deny":
            return Deny(f"{call.name} was denied and did not run. {rule.reason or 'A rule forbids it.'}", rule.when)
        if holds:
            return Ask(rule.role, rule.reason, rule.when) if rule.then == "ask" else Allow()
    return Ask()


def _evaluate(expression: str, variables: dict[str, Any]) -> bool | None:
    """None unless the expression gives true or false."""
    try:
        result = _compile(expression).execute(variables)
    except Exception as error:  # the library has no base class for its errors
        logger.debug("The rule `%s` cannot be evaluated for %s: %r", expression, variables["tool"], error)
        return None
    return result if isinstance(result, bool) else None


@lru_cache(maxsize=1024)
def _compile(expression: str) -> Any:
    import cel  # slow to import

    return cel.compile(expression)


def _strictest_role(rules: ApprovalRules) -> str | None:
    """Only admin ranks above other roles. Otherwise it is the first, since the narrowest rule must come first."""
    roles = [rule.role for rule in rules if rule.role]
    return "admin" if "admin" in roles else next(iter(roles), None)


def _next_question(asks: Sequence[Ask]) -> Ask:
    """One question for all that its approval would answer, with each one's reason."""
    first = next((ask for ask in asks if ask.approver_role), asks[0])
    answered = [ask for ask in asks if ask.is_answered_by(first.approver_role)]
    reason = " ".join(dict.fromkeys(ask.reason for ask in answered if ask.reason))
    return replace(first, reason=reason or None, grantable=all(ask.grantable for ask in answered))
