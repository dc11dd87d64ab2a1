"""Deciding whether a condition holds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from agentpool import manifest
from agentpool.errors import RunError
from agentpool.messages import Usage, as_json, as_text, now, parsed
from agentpool.nodes.plan import EdgeCondition

_FALSE = ("", "false", "none", "no", "0", "[]", "{}")


@dataclass(frozen=True, slots=True, kw_only=True)
class ConditionInputs:
    """All that a condition may look at."""

    output: Any
    variables: Mapping[str, Any]
    """`input`, `output` and `steps`, as JSON."""
    messages: int
    own_messages: int
    """Those of the steps that the edge leads from."""
    usage: Usage
    seconds: float


async def holds(test: EdgeCondition, facts: ConditionInputs) -> bool:
    """Raises `RunError` if that cannot be told."""
    match condition := test.condition:
        case manifest.CompoundCondition():
            decisive = condition.type == "or"
            for part in condition.conditions:
                if await holds(EdgeCondition(part, test.functions), facts) == decisive:
                    return decisive
            return not decisive
        case manifest.CallableCondition():
            return bool(await test.functions[condition.predicate](facts.output))
        case manifest.CelCondition():
            return _evaluate(condition.expression, facts.variables)
        case manifest.TemplateCondition():
            from agentpool.graphs.templates import render

            return render(condition.template, {**facts.variables, "now": now()}).strip().lower() not in _FALSE
        case manifest.MatchCondition():
            return _field(facts.variables["output"], condition.field) == as_json(condition.value)
        case manifest.WordMatchCondition():
            fold = str if condition.case_sensitive else str.casefold
            text = fold(as_text(facts.output))
            return (all if condition.mode == "all" else any)(fold(word) in text for word in condition.words)
        case manifest.MessageCountCondition():
            return (facts.messages if condition.count_mode == "total" else facts.own_messages) >= condition.max_messages
        case manifest.TokenThresholdCondition():
            usage = facts.usage
            used = {"total": usage.total_tokens, "prompt": usage.input_tokens, "completion": usage.output_tokens}
            return used[condition.count_type] >= condition.max_tokens
        case manifest.CostCondition():
            return (facts.usage.cost or 0) >= condition.max_cost
        case manifest.TimeCondition():
            return facts.seconds >= condition.duration


def _evaluate(expression: str, variables: Mapping[str, Any]) -> bool:
    import cel

    try:
        verdict = cel.compile(expression).execute(dict(variables))
    except Exception as error:  # the library has no base class for its errors
        raise RunError(
            f"`{expression}` cannot be evaluated: {type(error).__name__}: {error}", "misconfigured"
        ) from error
    if not isinstance(verdict, bool):
        raise RunError(f"`{expression}` is neither true nor false.", "misconfigured")
    return verdict


def _field(output: Any, path: str) -> Any:
    value = parsed(output)
    for name in path.split("."):
        if not isinstance(value, dict) or name not in value:
            raise RunError(f"The output has no field {path!r}.", "misconfigured")
        value = cast(Any, value[name])
    return value
