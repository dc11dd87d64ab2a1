"""The one layer that repeats a model's failed requests. It is a model itself, so it holds wherever one is used.

Circuit breakers: a model that keeps failing is left alone for a while, and then probed with one request.
"""

from __future__ import annotations

import logging
import math
import random
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import anyio
from pydantic_ai import RunContext
from pydantic_ai._fallback import request_stream_until_first_event
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.messages import ModelMessage, ModelResponse, ModelResponseStreamEvent
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from agentpool.manifest import ProviderModelConfig
from agentpool.manifest.models import CircuitBreakerConfig, ResilienceConfig, RetryConfig
from agentpool.models.call_ids import CallIdFitter
from agentpool.models.failures import TRANSIENT_CODES, BreakerOpen, describe_failure, is_overflow, is_transient
from agentpool.models.finish_reasons import check_finish_reason

logger = logging.getLogger(__name__)

T = TypeVar("T")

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


JITTER = 0.25


def backoff(config: RetryConfig) -> Iterator[float]:
    """The wait before each retry. Each is cut by a random share, so that runs that failed together part ways."""
    delay = config.initial_delay
    for _ in range(config.attempts - 1):
        delay = min(delay, config.max_delay)
        yield delay * random.uniform(1 - JITTER, 1)
        delay *= 2


@dataclass(slots=True)
class _Tries:
    """What is left of one model's policy for one request."""

    config: RetryConfig
    breaker: CircuitBreaker
    delays: Iterator[float]
    wait: float = 0
    last_word: Exception | None = None
    """The failure after which the model is not asked again."""

    def allow_another(self, error: Exception) -> bool:
        wait = next(self.delays, None) if is_transient(error) and not isinstance(error, BreakerOpen) else None
        if wait is not None and isinstance(error, ModelAPIError) and error.retry_after is not None:
            wait = error.retry_after if error.retry_after <= self.config.max_retry_after else None
        if wait is None or self.breaker.state != "closed":
            self.last_word = None if is_overflow(error) else error  # a shorter request may follow
            return False
        logger.info("%s failed with %s; trying again in %.1f s", self.breaker.name, type(error).__name__, wait)
        self.wait = wait
        return True


class RequestAttempts:
    """The attempts at one request, kept by a reader who can take back a broken stream's output and ask again.

    A model finds it as `attempts` on the run's deps. So the policy counts all requests, however each of them failed.
    """

    def __init__(self) -> None:
        self.by_model: dict[int, _Tries] = {}
        self.streaming: _Tries | None = None

    def may_restart(self, error: Exception, model: Model) -> bool:
        """Whether to ask `model` again, after this error reached the reader."""
        tries, self.streaming = self.streaming, None
        failure = describe_failure(error)
        if not (tries and tries.config.after_output and failure and failure.code in TRANSIENT_CODES):
            return False
        return tries.allow_another(error) or isinstance(model, FallbackModel)


class ResilientModel(WrapperModel):
    """A stream is repeated here until its first output. After that it is for its reader to: see `RequestAttempts`."""

    def __init__(self, wrapped: Model, config: ResilienceConfig, breaker: CircuitBreaker) -> None:
        super().__init__(wrapped)
        self._config = config
        self._breaker = breaker
        self._call_ids = CallIdFitter(wrapped)

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        async def attempt() -> ModelResponse:
            with self._breaker.request(self._config.circuit_breaker):
                return self._accepted(await self.wrapped.request(messages, model_settings, model_request_parameters))

        messages = self._call_ids.fit(messages)
        return await _retrying(attempt, self._tries())

    async def relay(
        self,
        attempts: RequestAttempts,
        listener: Callable[[ModelResponseStreamEvent], None],
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        """Like `request_stream`, read to its end for a listener."""

        async def attempt() -> ModelResponse:
            with self._breaker.request(self._config.circuit_breaker) as responding:
                async with self.wrapped.request_stream(messages, model_settings, model_request_parameters) as stream:
                    async for event in stream:
                        if attempts.streaming is None:
                            attempts.streaming = tries
                            responding()
                        listener(event)
                return self._accepted(stream.get())

        messages = self._call_ids.fit(messages)
        tries, attempts.streaming = attempts.by_model.setdefault(id(self), self._tries()), None
        return await _retrying(attempt, tries, until=lambda: attempts.streaming is not None)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        async def attempt() -> tuple[StreamedResponse, AsyncExitStack]:
            async with AsyncExitStack() as stack:
                responding = stack.enter_context(self._breaker.request(self._config.circuit_breaker))
                stream = await stack.enter_async_context(
                    request_stream_until_first_event(
                        self.wrapped, None, messages, model_settings, model_request_parameters, run_context
                    )
                )
                stack.enter_context(self._accepting(stream))
                if not stream.get().parts:  # it is over already, and closing it now tells whether it was cut short
                    return stream, AsyncExitStack()
                responding()
                return stream, stack.pop_all()

        messages = self._call_ids.fit(messages)
        kept = getattr(run_context and run_context.deps, "attempts", None)
        attempts = kept if isinstance(kept, RequestAttempts) else RequestAttempts()
        tries = attempts.by_model.setdefault(id(self), self._tries())
        stream, stack = await _retrying(attempt, tries)
        attempts.streaming = tries
        async with stack:
            yield stream

    def _accepted(self, response: ModelResponse) -> ModelResponse:
        """Every response passes here, whichever way it was asked for."""
        check_finish_reason(response, self.model_name)
        self._call_ids.mark_own(response)
        return response

    @contextmanager
    def _accepting(self, stream: StreamedResponse) -> Generator[None]:
        yield
        if not stream.cancelled:
            self._accepted(stream.get())

    def _tries(self) -> _Tries:
        return _Tries(self._config.retry, self._breaker, backoff(self._config.retry))


async def _retrying(attempt: Callable[[], Awaitable[T]], tries: _Tries, until: Callable[[], bool] = lambda: False) -> T:
    if tries.last_word:
        raise tries.last_word
    while True:
        if tries.wait:
            await anyio.sleep(tries.wait)
            tries.wait = 0
        try:
            return await attempt()
        except Exception as error:
            if until() or not tries.allow_another(error):
                raise
