"""How much of a session an agent's model is shown."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from agentpool.manifest.values import Config


class SlidingWindowConfig(Config):
    """The newest messages, by number."""

    type: Literal["sliding_window"] = Field(default="sliding_window", description="The kind of memory.")
    max_messages: PositiveInt = Field(default=40, description="The most messages shown. Each tool result is one.")


class TokenLimitConfig(Config):
    """The newest messages, by size."""

    type: Literal["token_limit"] = Field(default="token_limit", description="The kind of memory.")
    max_tokens: PositiveInt = Field(description="The most tokens of messages shown, by an estimate.")


class SummaryConfig(Config):
    """A summary of the older messages, and the newer ones as they are."""

    type: Literal["summary"] = Field(default="summary", description="The kind of memory.")
    summarize_after: PositiveInt = Field(default=40, description="How many messages may follow the last summary.")


MemoryConfig = Annotated[SlidingWindowConfig | TokenLimitConfig | SummaryConfig, Field(discriminator="type")]
