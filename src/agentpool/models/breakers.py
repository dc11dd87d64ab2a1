"""Circuit breakers: a model that keeps failing is left alone for a while, and then probed with one request."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import Literal

from agentpool.manifest import ProviderModelConfig
from agentpool.manifest.resilience import CircuitBreakerConfig
from agentpool.models.failures import BreakerOpen, is_transient

logger = logging.getLogger(__name__)

BreakerState = Literal["closed", "open", "half_open"]


class CircuitBreaker:
    def __init__(self, name: str) -> None:
        self.name = name
        self._failures = 0
        self._open_until: float | None = None
        self._probe: object | None = None

    @property
    def state(self) -> BreakerState:
        if self._open_until is None:
            return "closed"
        return "open" if time.monotonic() < self._open_until else "half_open"

    @contextmanager
    def request(self, config: CircuitBreakerConfig) -> Generator[Callable[[], None]]:
        """Admit one request and note how it ends. A stream calls what is yielded as soon as it has output.

        Raises:
            BreakerOpen: The request must not be sent.
        """
        ticket = self._admit()

        def responding() -> None:
            if self._probe is ticket:  # others need not wait for the end of a long answer
                self._close()

        try:
            yield responding
        except Exception as error:
            if is_transient(error):
                self._fail(ticket, config)
            else:  # a refusal is a sign of life
                self._succeed(ticket)
            raise
        else:
            self._succeed(ticket)
        finally:
            if self._probe is ticket:  # it was cancelled, so the next request probes
                self._probe = None

    def _admit(self) -> object:
        ticket = object()
        if self._open_until is not None:
            wait = self._open_until - time.monotonic()
            if wait > 0 or self._probe:
                raise BreakerOpen(self.name, "Its circuit breaker is open", retry_after=max(math.ceil(wait), 1))
            self._probe = ticket
        return ticket

    def _counts(self, ticket: object) -> bool:
        """A request that was under way when the breaker opened has no say any more."""
        return self._open_until is None or self._probe is ticket

    def _succeed(self, ticket: object) -> None:
        if self._counts(ticket):
            self._close()

    def _fail(self, ticket: object, config: CircuitBreakerConfig) -> None:
        if self._counts(ticket):
            self._failures += 1
            if self._probe is ticket or self._failures >= config.failures:
                self._open_until = time.monotonic() + config.reset_after
                logger.warning("%s keeps failing, and gets no requests for %g s", self.name, config.reset_after)

    def _close(self) -> None:
        self._failures, self._open_until, self._probe = 0, None, None


class CircuitBreakers:
    """One for each model at each address, whichever agents use it."""

    def __init__(self) -> None:
        self._by_model: dict[str, dict[str | None, CircuitBreaker]] = {}

    def of(self, config: ProviderModelConfig) -> CircuitBreaker:
        by_address = self._by_model.setdefault(config.identifier, {})
        # An address may hold a secret, so a number tells a model's second address from its first.
        name = f"{config.identifier}#{len(by_address) + 1}" if by_address else config.identifier
        return by_address.setdefault(config.base_url, CircuitBreaker(name))

    def states(self) -> dict[str, BreakerState]:
        """By `provider:model`, for every model that has been built."""
        return {breaker.name: breaker.state for group in self._by_model.values() for breaker in group.values()}
