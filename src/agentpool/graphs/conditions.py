"""Evaluates the conditions of edges and connections."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from agentpool import manifest
from agentpool.errors import RunError
from agentpool.messages import Usage, as_json, as_text, now, parse_if_json
from agentpool.nodes.plan import EdgeCondition

_FALSE = ("", "false", "none", "no", "0", "[]", "{}")


@dataclass(frozen=True, slots=True, kw_only=True)
class ConditionInputs:
    """The values that a condition can test."""

    output: Any
    variables: Mapping[str, Any]
    """`input`, `output` and `steps`, as JSON."""
    messages: int
    own_messages: int
    """The number of messages from the edge's source steps."""
    usage: Usage
    seconds: float


async def evaluate_condition(edge_condition: EdgeCondition, inputs: ConditionInputs) -> bool:
    """Whether the condition is true. Raises `RunError` if it cannot be evaluated."""
    match condition := edge_condition.condition:
        case manifest.CompoundCondition():
            decisive = condition.type == "or"
            for part in condition.conditions:
                if await evaluate_condition(EdgeCondition(part, edge_condition.functions), inputs) == decisive:
                    return decisive
            return not decisive
        case manifest.CallableCondition():
            return bool(await edge_condition.functions[condition.predicate](inputs.output))
        case manifest.CelCondition():
            return _evaluate_cel(condition.expression, inputs.variables)
        case manifest.TemplateCondition():
            from agentpool.graphs.templates import render  # Jinja2 is slow to import

            return render(condition.template, {**inputs.variables, "now": now()}).strip().lower() not in _FALSE
        case manifest.MatchCondition():
            return _field(inputs.variables["output"], condition.field) == as_json(condition.value)
        case manifest.WordMatchCondition():
            fold = str if condition.case_sensitive else str.casefold
            text = fold(as_text(inputs.output))
            return (all if condition.mode == "all" else any)(fold(word) in text for word in condition.words)
        case manifest.MessageCountCondition():
            messages = inputs.messages if condition.count_mode == "total" else inputs.own_messages
            return messages >= condition.max_messages
        case manifest.TokenThresholdCondition():
            usage = inputs.usage
            used = {"total": usage.total_tokens, "prompt": usage.input_tokens, "completion": usage.output_tokens}
            return used[condition.count_type] >= condition.max_tokens
        case manifest.CostCondition():
            return (inputs.usage.cost or 0) >= condition.max_cost
        case manifest.TimeCondition():
            return inputs.seconds >= condition.duration


def _evaluate_cel(expression: str, variables: Mapping[str, Any]) -> bool:
    import cel  # slow to import

    try:
        result = cel.compile(expression).execute(dict(variables))
    except Exception as error:  # the library has no base class for its errors
        raise RunError(
            f"`{expression}` cannot be evaluated: {type(error).__name__}: {error}", "misconfigured"
        ) from error
    if not isinstance(result, bool):
        raise RunError(f"`{expression}` is neither true nor false.", "misconfigured")
    return result


def _field(output: Any, path: str) -> Any:
    value = parse_if_json(output)
    for name in path.split("."):
        if not isinstance(value, dict) or name not in value:
            raise RunError(f"The output has no field {path!r}.", "misconfigured")
        value = cast(Any, value[name])
    return value
