"""What happens when a model's provider fails."""

from __future__ import annotations

from typing import Self

from pydantic import Field, PositiveInt

from agentpool.manifest.values import Config, Duration, Timeout


class RetryConfig(Config):
    """How a request is repeated after a rate limit, a timeout, a lost connection or a server error."""

    attempts: PositiveInt = Field(default=5, description="The most requests, with the first. 1 never retries.")
    initial_delay: Duration = Field(default=1, description="The first wait. Each further one is twice as long.")
    max_delay: Duration = Field(default=8, description="Where the waits stop growing.")
    max_retry_after: Duration = Field(default=60, description="The longest Retry-After that is waited for.")
    after_output: bool = Field(default=True, description="Also retry a stream that has begun, and retract its text.")


class CircuitBreakerConfig(Config):
    """When a failing model is left alone."""

    failures: PositiveInt = Field(default=15, description="Failed requests in a row, retries included, that open it.")
    reset_after: Timeout = Field(default=30, description="How long it stays open before one request probes the model.")


class ResilienceConfig(Config):
    """Retries and the circuit breaker."""

    retry: RetryConfig = Field(default_factory=RetryConfig, description="How failed requests are repeated.")
    circuit_breaker: CircuitBreakerConfig = Field(
        default_factory=CircuitBreakerConfig, description="When requests to a failing model stop, and resume."
    )

    def over(self, inherited: Self) -> Self:
        """These settings, with the inherited value for each key that was not written."""
        own = self.model_dump(exclude_unset=True)
        return self.model_validate({name: keys | own.get(name, {}) for name, keys in inherited.model_dump().items()})
