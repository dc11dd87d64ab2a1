"""What a run may spend, and how much of a tool's output it takes in."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, cast

from pydantic_ai import BinaryContent, ToolReturn

from agentpool.errors import RunError
from agentpool.manifest.limits import BudgetConfig
from agentpool.messages import Usage, as_text


def check_budget(budget: BudgetConfig, usage: Usage, whose: str) -> None:
    """Raises `RunError` if more was spent than the budget allows."""
    spent = {
        "input_tokens_limit": usage.input_tokens,
        "output_tokens_limit": usage.output_tokens,
        "total_tokens_limit": usage.total_tokens,
        "cost_limit": usage.cost or 0,
    }
    for key, amount in spent.items():
        if (limit := getattr(budget, key)) is not None and amount > float(limit):
            message = f"The run reached a limit: it spent {round(amount, 6)}, and {whose} {key} is {limit}."
            raise RunError(message, "limit_exceeded")


def clip_result(result: Any, limit: int) -> Any:
    """A tool's result with at most `limit` bytes of text. Data that is over it becomes text; files stay whole."""
    if isinstance(result, ToolReturn):
        wrapped = cast("ToolReturn[Any]", result)
        return replace(wrapped, return_value=clip_result(wrapped.return_value, limit))
    items = cast("list[Any]", result) if isinstance(result, list) else [result]
    files = [item for item in items if isinstance(item, BinaryContent)]
    whole = cast(Any, result)
    text = as_text([item for item in items if not isinstance(item, BinaryContent)] if files else whole)
    if (clipped := clip(text, limit)) is text:
        return whole
    return [clipped, *files] if files else clipped


def clip(text: str, limit: int) -> str:
    if len(data := text.encode(errors="replace")) <= limit:
        return text
    return f"{data[:limit].decode(errors='ignore')}\n[Truncated: these are the first {limit} of {len(data)} bytes.]"
