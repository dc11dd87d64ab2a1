"""Limits on a run's tokens and cost."""

from __future__ import annotations

from pydantic_ai import ModelResponse
from pydantic_ai.usage import UsageLimits

from agentpool.errors import Failure, RunError
from agentpool.manifest.settings import BudgetConfig
from agentpool.messages import Usage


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
