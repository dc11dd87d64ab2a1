"""Config models for approvals: the rules that judge a tool call, and the webhooks that are told when one waits."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import product
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from agentpool.manifest.triggers import ChannelConfig
from agentpool.manifest.values import Config, Text, Timeout, check_cel, suggest, validated_by

_VARIABLES = ("tool", "args", "caller", "agent")
_CALLER_FIELDS = ("user", "workspace", "roles")
_CEL_TYPES = ("bool", "bytes", "double", "int", "list", "map", "null_type", "optional", "string", "type", "uint")
_CEL_SAMPLES = ("''", "1", "1.0", "[]", "timestamp('2020-01-01T00:00:00Z')", "duration('1s')", "optional.of(1)")
_COMMON_FUNCTIONS = ("contains", "double", "endsWith", "int", "matches", "size", "startsWith", "string", "timestamp")
_STRING = r"""(?:[rR](?:'[^']*'|"[^"]*")|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")"""
_MACRO_VARIABLE = re.compile(r"\.\s*\w+\(\s*(\w+)\s*,")  # the `x` of `list.all(x, ...)`


def _fields_read(expression: str, variable: str) -> list[str]:
    """The names in `variable.name` and `variable['name']`, outside strings and comments. Methods do not count."""
    access = rf"""(?<![\w.]){variable}\s*(?:\.\s*(\w+)\b(?!\s*\()|\[\s*['"]([^'"\\]*)['"]\s*\])"""
    found = re.finditer(rf"{_STRING}|//.*|{access}", expression)
    return [name for match in found if (name := match[1] or match[2])]


def _is_function(name: str) -> bool:
    """Whether CEL has a function or method of this name. The library can only tell by failing to call it."""
    import cel  # slow to import

    forms = ("{name}({x})", "({x}).{name}()", "({x}).{name}({x})", "optional.{name}({x})", "optional.{name}()")
    for form, sample in product(forms, _CEL_SAMPLES):
        try:
            cel.evaluate(form.format(name=name, x=sample))
        except Exception as error:  # the library has no base class for its errors
            if "Undefined variable or function" in str(error):
                continue
        return True
    return False


def _check_condition(text: str) -> None:
    program = check_cel(text, example="args.amount > 50 && 'support' in caller.roles")
    known = {*_VARIABLES, *_CEL_TYPES, *_MACRO_VARIABLE.findall(text)}
    if name := next((name for name in program.variables() if name not in known), None):
        raise ValueError(f"a rule has no variable '{name}'; {suggest(name, _VARIABLES)}")
    if name := next((name for name in program.functions() if name[0].isalpha() and not _is_function(name)), None):
        raise ValueError(f"CEL has no function '{name}'; {suggest(name, _COMMON_FUNCTIONS)}")
    if name := next((name for name in _fields_read(text, "caller") if name not in _CALLER_FIELDS), None):
        raise ValueError(f"a caller has no '{name}'; {suggest(name, _CALLER_FIELDS)}")


class ApprovalRuleConfig(Config):
    """One rule for tool calls. The first rule that holds decides. If none holds, the call needs an approval."""

    when: Annotated[str, validated_by(_check_condition)] | None = Field(
        default=None, description="A CEL expression over tool, args, caller and agent. Without it, the rule holds."
    )
    then: Literal["allow", "ask", "deny"] = Field(description="Run the call, ask for approval, or refuse it.")
    role: Text | None = Field(default=None, description="With ask: only a caller with this role can answer.")
    reason: Text | None = Field(default=None, description="Shown to the approver for ask, and to the model for deny.")

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.role and self.then != "ask":
            raise ValueError("'role' names who approves, so it needs then: ask; test the caller's roles in 'when'")
        return self


ApprovalRules = tuple[ApprovalRuleConfig, ...]


def rules_field(subject: str) -> Any:
    """The field `approval`, for rules about `subject`."""
    text = f"Rules that allow, ask about or deny {subject}. The first that holds decides. If none holds, it asks."
    return Field(default=None, description=text)


def check_rules(config: Config, rules: ApprovalRules | None, short_form: str) -> None:
    """Raises `ValueError` if the rules are given together with their short form, or if one can never apply."""
    if rules is None:
        return
    if not rules:
        raise ValueError("'approval' needs a rule; to ask about every call, write [{then: ask}]")
    if short_form in config.model_fields_set:
        raise ValueError(f"'approval' takes the place of '{short_form}'; remove one of them")
    if any(rule.when is None for rule in rules[:-1]):
        raise ValueError("a rule without 'when' always holds, so the rules after it never apply; put it last")


def unknown_arguments(rules: Sequence[ApprovalRuleConfig], known: Collection[str]) -> Iterator[tuple[int, str]]:
    """The index of each rule that reads an argument which is not `known`, with a message."""
    for index, rule in enumerate(rules):
        if name := next((name for name in _fields_read(rule.when or "", "args") if name not in known), None):
            yield index, f"the tool has no argument '{name}'; {suggest(name, sorted(set(known)))}"


class ApprovalChannelConfig(ChannelConfig):
    """A webhook that is told of approvals."""

    roles: tuple[Text, ...] | None = Field(
        default=None, min_length=1, description="Only the approvals that need one of these roles. Default: all."
    )
    closed: bool = Field(default=False, description="Also tell it when the approval is answered, expires or ends.")


class ApprovalsConfig(Config):
    """How approvals behave."""

    expire_after: Timeout = Field(default=7 * 86400, description="How long an approval waits for its answer.")
    notify: tuple[ApprovalChannelConfig, ...] = Field(default=(), description="Webhooks that are told of approvals.")
