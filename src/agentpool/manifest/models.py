"""Config models for language models, with their prices, retries and circuit breakers."""

from __future__ import annotations

from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from agentpool.manifest.values import Config, Duration, Regex, Text, Timeout, Url, union_error, validated_by


class RetryConfig(Config):
    """How a request is repeated after a rate limit, a timeout, a lost connection or a server error."""

    attempts: PositiveInt = Field(default=5, description="The most requests, with the first. 1 never retries.")
    initial_delay: Duration = Field(default=1, description="The first wait. Each further one is twice as long.")
    max_delay: Duration = Field(default=8, description="Where the waits stop growing.")
    max_retry_after: Duration = Field(default=60, description="The longest Retry-After that is waited for.")
    after_output: bool = Field(default=True, description="Also retry a stream that has begun, and retract its text.")


class CircuitBreakerConfig(Config):
    """When requests to a failing model are suspended."""

    failures: PositiveInt = Field(default=15, description="Failed requests in a row, retries included, that open it.")
    reset_after: Timeout = Field(default=30, description="How long it stays open before one request probes the model.")


class ResilienceConfig(Config):
    """Retries and the circuit breaker."""

    retry: RetryConfig = Field(default_factory=RetryConfig, description="How failed requests are repeated.")
    circuit_breaker: CircuitBreakerConfig = Field(
        default_factory=CircuitBreakerConfig, description="When requests to a failing model stop, and resume."
    )

    def with_defaults(self, inherited: Self) -> Self:
        """Fill each key that was not set with its inherited value."""
        own = self.model_dump(exclude_unset=True)
        return self.model_validate({name: keys | own.get(name, {}) for name, keys in inherited.model_dump().items()})


_NON_OPENAI_PROVIDERS = (
    "anthropic",
    "bedrock",
    "cohere",
    "google",
    "google-cloud",
    "groq",
    "huggingface",
    "mistral",
    "xai",
)


def _check_identifier(text: str) -> None:
    provider, _, name = text.partition(":")
    if not (provider and name):
        raise ValueError(f"'{text}' is not of the form provider:model, such as openai:gpt-6-luna")


Thinking = Annotated[
    bool | Literal["minimal", "low", "medium", "high", "xhigh", "max"],
    union_error("true, false, minimal, low, medium, high, xhigh or max"),
]


CacheLifetime = Annotated[bool | Literal["5m", "1h"], union_error("true, false, 5m or 1h")]


class PriceConfig(Config):
    """What a model costs, in US dollars for a million tokens."""

    input: Decimal = Field(ge=0, description="Tokens sent to the model.")
    output: Decimal = Field(ge=0, description="Tokens that the model writes.")
    cached_input: Decimal | None = Field(default=None, ge=0, description="Tokens read from a cache. Default: input.")
    cache_write: Decimal | None = Field(default=None, ge=0, description="Tokens written to a cache. Default: input.")


class ProviderModelConfig(Config):
    """A model of a provider, or of a server that speaks a provider's API."""

    type: Literal["provider"] = Field(default="provider", description="The kind of model.")
    identifier: Annotated[str, validated_by(_check_identifier)] = Field(description="provider:model")
    base_url: Url | None = Field(default=None, description="Where the API is, if not at the provider.")
    api_key: str | None = Field(
        default=None, repr=False, description="Default: the provider's own variable, but none for another server."
    )
    api_type: Literal["chat", "responses"] | None = Field(
        default=None, description="Which OpenAI API to speak. Default: chat with a base_url, else responses."
    )
    require_finish_reason: bool = Field(default=True, description="Fail a stream that ends without a finish reason.")
    resilience: ResilienceConfig = Field(default_factory=ResilienceConfig, description="Overrides the top-level keys.")
    context_window: PositiveInt | None = Field(default=None, description="How many tokens the model can hold.")
    price: PriceConfig | None = Field(default=None, description="Default: the provider's list price, if known.")
    temperature: float | None = Field(default=None, ge=0, description="Randomness of sampling.")
    max_tokens: PositiveInt | None = Field(default=None, description="The most tokens in one response.")
    top_p: float | None = Field(default=None, ge=0, le=1, description="Sample from this share of the probability.")
    top_k: PositiveInt | None = Field(default=None, description="Sample from this many tokens.")
    timeout: Timeout | None = Field(
        default=None, description="How long the provider may send nothing but pings. Default: 10m."
    )
    seed: int | None = Field(default=None, description="Seed for sampling.")
    parallel_tool_calls: bool | None = Field(default=None, description="Allow several tool calls in one response.")
    presence_penalty: float | None = Field(default=None, description="Penalty for a token that has appeared.")
    frequency_penalty: float | None = Field(default=None, description="Penalty for each appearance of a token.")
    logit_bias: dict[str, int] | None = Field(default=None, description="Bias by token id.")
    stop_sequences: list[str] | None = Field(default=None, description="Texts that end the response.")
    extra_headers: dict[str, str] | None = Field(default=None, repr=False, description="Added to every request.")
    extra_body: dict[str, Any] | None = Field(default=None, description="Merged into every request's body.")
    thinking: Thinking | None = Field(default=None, description="Whether, or how hard, the model reasons.")
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = Field(
        default=None, description="OpenAI's reasoning effort."
    )
    cache_instructions: CacheLifetime | None = Field(
        default=None, description="Cache the system prompt. Default: true for Anthropic."
    )
    cache_tool_definitions: CacheLifetime | None = Field(
        default=None, description="Cache the tools. Default: true for Anthropic."
    )
    cache_messages: CacheLifetime | None = Field(
        default=None, description="Cache the history. Default: true for Anthropic."
    )

    @model_validator(mode="after")
    def _check_reasoning_effort(self) -> Self:
        provider = self.identifier.partition(":")[0]
        if self.reasoning_effort and provider.removeprefix("gateway/") in _NON_OPENAI_PROVIDERS:
            raise ValueError(f"{provider} takes no 'reasoning_effort'; use 'thinking'")
        return self


class ScriptedCall(Config):
    """A tool call that a scripted model makes."""

    tool: Text = Field(description="The tool's name.")
    arguments: dict[str, Any] = Field(default={}, description="Strings may hold {input} and named groups.")


class ScriptedRule(Config):
    """What a scripted model does. Texts may hold {input}, {result} and the named groups of `match`."""

    match: Regex | None = Field(
        default=None, description="Searched in the last user message, ignoring case. Without it, the rule always holds."
    )
    reasoning: str | None = Field(default=None, description="Streamed as the model's reasoning.")
    call: tuple[ScriptedCall, ...] = Field(default=(), description="Tools to call before replying.")
    reply: Annotated[str | dict[str, Any], union_error("text or a map")] | None = Field(
        default=None, description="Text, or a map for structured output. With `call`, it follows the result."
    )


class ScriptedModelConfig(Config):
    """A model that follows rules and needs no key."""

    type: Literal["scripted"] = Field(default="scripted", description="The kind of model.")
    rules: tuple[ScriptedRule, ...] = Field(default=(), description="The first match wins. With none, it echoes.")
    delay: Duration = Field(default=0, description="The pause between words.")


class FallbackModelConfig(Config):
    """Models that are tried in order until one answers."""

    type: Literal["fallback"] = Field(default="fallback", description="The kind of model.")
    models: tuple[ModelConfig, ...] = Field(min_length=1, description="Tried in order until one answers.")
    resilience: ResilienceConfig = Field(default_factory=ResilienceConfig, description="For each of these models.")


ModelConfig = Annotated[ProviderModelConfig | ScriptedModelConfig | FallbackModelConfig, Field(discriminator="type")]
