"""Limits on a run's tokens and cost, and on the size of a tool's result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from pydantic_ai import BinaryContent, ModelResponse, ToolReturn
from pydantic_ai.usage import UsageLimits

from agentpool.errors import Failure, RunError
from agentpool.manifest.settings import BudgetConfig
from agentpool.messages import Usage, as_text


def overspent(budget: BudgetConfig, usage: Usage) -> Failure | None:
    """The failure for the first limit that the usage exceeds, if any."""
    spent = {
        "input_tokens_limit": usage.input_tokens,
        "output_tokens_limit": usage.output_tokens,
        "total_tokens_limit": usage.total_tokens,
        "cost_limit": usage.cost or 0,
    }
    for key, amount in spent.items():
        if (limit := getattr(budget, key)) is not None and amount > float(limit):
            message = f"The run reached a limit: it spent {round(amount, 6)}, and limits.{key} is {limit}."
            return Failure("limit_exceeded", message)
    return None


def require_known_cost(response: ModelResponse, *budgets: BudgetConfig | UsageLimits | None) -> None:
    """Raises `RunError` if a `cost_limit` applies, and the cost of a provider's response is unknown."""
    if response.usage.cost is not None or not response.provider_url:  # the scripted model has no provider
        return
    if any(budget and budget.cost_limit is not None for budget in budgets):
        cause = "has no known `price`" if response.usage.total_tokens else "reported no usage"
        raise RunError(
            f"A cost_limit cannot be kept, because the model {response.model_name!r} {cause}.", "misconfigured"
        )


def edit_result(result: Any, edit: Callable[[str], str]) -> Any:
    """Apply `edit` to a tool result's text. Data becomes text if the edit changes it. Files are left as they are."""
    if isinstance(result, ToolReturn):
        wrapped = cast("ToolReturn[Any]", result)
        return replace(wrapped, return_value=edit_result(wrapped.return_value, edit))
    items = cast("list[Any]", result) if isinstance(result, list) else [result]
    files = [item for item in items if isinstance(item, BinaryContent)]
    original = cast(Any, result)
    text = as_text([item for item in items if not isinstance(item, BinaryContent)] if files else original)
    if (edited := edit(text)) == text:
        return original
    return [edited, *files] if files else edited


def clip(text: str, limit: int) -> str:
    """Truncate text to `limit` bytes of UTF-8, with a note that says so."""
    if len(data := text.encode(errors="replace")) <= limit:
        return text
    return f"{data[:limit].decode(errors='ignore')}\n[Truncated: these are the first {limit} of {len(data)} bytes.]"
