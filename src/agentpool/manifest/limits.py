"""How much callers and runs may use."""

from __future__ import annotations

import re
from decimal import Decimal
from typing import Annotated

from pydantic import ByteSize, Field, NonNegativeInt, PositiveInt

from agentpool.manifest.values import Config, Size, Timeout, checked


def _check_rate(text: str) -> None:
    if not re.fullmatch(r"[1-9]\d{0,8} ?(/|per) ?([1-9]\d{0,3} ?)?(second|minute|hour|day)s?", text):
        raise ValueError("must be a rate such as 60/minute, 1000/day or 5/10 seconds")


def _check_counter_store(url: str) -> None:
    if url != "memory" and not url.startswith(("redis://", "rediss://")):
        raise ValueError("must be memory or a Redis URL, such as redis://localhost:6379")


Rate = Annotated[str, checked(_check_rate)]


class RateLimitsConfig(Config):
    """How often things may happen."""

    per_user: Rate | None = Field(default=None, description="Runs that one user may start, such as 60/minute.")
    per_agent: Rate | None = Field(default=None, description="Runs of one node that all callers together may start.")
    failed_auth: Rate = Field(default="30/minute", description="Wrong credentials from one address.")
    storage: Annotated[str, checked(_check_counter_store)] = Field(
        default="memory", repr=False, description="Where runs are counted: memory, or a Redis URL to share the count."
    )


class BudgetConfig(Config):
    """The most that one run may spend, with its members and subagents."""

    input_tokens_limit: PositiveInt | None = Field(default=None, description="Tokens sent to models.")
    output_tokens_limit: PositiveInt | None = Field(default=None, description="Tokens that models write.")
    total_tokens_limit: PositiveInt | None = Field(default=None, description="Tokens in both directions.")
    cost_limit: Decimal | None = Field(default=None, gt=0, description="US dollars.")


class LimitsConfig(BudgetConfig):
    """What no run may exceed."""

    concurrent_runs: PositiveInt = Field(default=2000, description="Runs at work in one process. More are queued.")
    concurrent_runs_per_user: PositiveInt | None = Field(default=None, description="One user's runs at work.")
    queued_runs: NonNegativeInt = Field(default=2000, description="Runs queued in one process. More are refused.")
    queued_runs_per_user: NonNegativeInt | None = Field(default=None, description="One user's queued runs.")
    queued_runs_per_session: NonNegativeInt = Field(default=100, description="One session's queued runs.")
    run_timeout: Timeout = Field(default=12 * 3600, description="How long a run may work. Waits do not count.")
    tool_timeout: Timeout = Field(default=3600, description="How long a tool call may take. Delegation is exempt.")
    max_tool_output: Size = Field(default=ByteSize(2**20), description="How much of a tool's text is kept.")
