"""Retries and circuit breakers for model requests.

This is the only layer that repeats a failed request: the SDKs' own retries are off. It is a model wrapper, so it
applies wherever the model is used.
"""

from __future__ import annotations

import logging
import math
import random
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any, Literal, TypeVar

import anyio
from pydantic_ai import RunContext
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.messages import ModelMessage, ModelResponse, ModelResponseStreamEvent
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.settings import ModelSettings

from agentpool.errors import RunError
from agentpool.manifest import ProviderModelConfig
from agentpool.manifest.models import CircuitBreakerConfig, ResilienceConfig, RetryConfig
from agentpool.models.failures import (
    TRANSIENT_CODES,
    BreakerOpen,
    check_finish_reason,
    describe_failure,
    is_overflow,
    is_transient,
)
from agentpool.models.lowlevel import request_stream_until_first_event
from agentpool.models.lowlevel.steps import RelayableModel
from agentpool.models.message_conversion import CallIdMapper
from agentpool.network import is_local_shortage

logger = logging.getLogger(__name__)

T = TypeVar("T")
BreakerState = Literal["closed", "open", "half_open"]

JITTER = 0.25


class ResilientModel(RelayableModel):
    """A provider's model with retries and a circuit breaker.

    A stream is retried here only until its first output. After that, only the reader can retract the output and ask
    again: see `RequestAttempts`.
    """

    def __init__(self, wrapped: Model, config: ResilienceConfig, breaker: CircuitBreaker) -> None:
        super().__init__(wrapped)
        self._config = config
        self._breaker = breaker
        self._call_ids = CallIdMapper(wrapped)

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        async def attempt() -> ModelResponse:
            with self._breaker.guard(self._config.circuit_breaker):
                return self._accept(await self.wrapped.request(messages, model_settings, model_request_parameters))

        messages = self._call_ids.map_ids(messages)
        return await RetryBudget(self._config.retry, self._breaker).run(attempt)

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
                on_output = stack.enter_context(self._breaker.guard(self._config.circuit_breaker))
                stream = await stack.enter_async_context(
                    request_stream_until_first_event(
                        self.wrapped, None, messages, model_settings, model_request_parameters, run_context
                    )
                )
                stack.enter_context(self._accept_on_exit(stream))
                if not stream.get().parts:  # the stream has ended, and closing it now raises if it was cut short
                    return stream, AsyncExitStack()
                on_output()
                return stream, stack.pop_all()

        messages = self._call_ids.map_ids(messages)
        attempts, budget = self._attempts(run_context and run_context.deps)
        stream, stack = await budget.run(attempt)
        attempts.streaming = budget
        async with stack:
            yield stream

    async def relay(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        deps: object,
        on_event: Callable[[ModelResponseStreamEvent], None],
    ) -> ModelResponse:
        async def attempt() -> ModelResponse:
            with self._breaker.guard(self._config.circuit_breaker) as on_output:
                async with self.wrapped.request_stream(messages, model_settings, model_request_parameters) as stream:
                    async for event in stream:
                        if attempts.streaming is None:
                            attempts.streaming = budget
                            on_output()
                        on_event(event)
                return self._accept(stream.get())

        messages = self._call_ids.map_ids(messages)
        attempts, budget = self._attempts(deps)
        attempts.streaming = None
        return await budget.run(attempt, until=lambda: attempts.streaming is not None)

    def _attempts(self, deps: object) -> tuple[RequestAttempts, RetryBudget]:
        """The reader's attempts at the current request, and this model's budget among them."""
        shared = getattr(deps, "attempts", None)
        attempts = shared if isinstance(shared, RequestAttempts) else RequestAttempts()
        return attempts, attempts.budgets.setdefault(id(self), RetryBudget(self._config.retry, self._breaker))

    def _accept(self, response: ModelResponse) -> ModelResponse:
        check_finish_reason(response, self.model_name)
        self._call_ids.record_issuer(response)
        return response

    @contextmanager
    def _accept_on_exit(self, stream: StreamedResponse) -> Generator[None]:
        yield
        if not stream.cancelled:
            self._accept(stream.get())


class RequestAttempts:
    """The retry budgets of one request, shared between the models and the reader of their stream.

    The reader puts this object at `attempts` on the run's deps, where `ResilientModel` finds it. Failures before and
    after the first output then count against the same budget.
    """

    def __init__(self) -> None:
        self.budgets: dict[int, RetryBudget] = {}
        """By the `id` of the model, since a fallback model has several."""
        self.streaming: RetryBudget | None = None
        """The budget of the model whose stream is being read."""

    def may_restart(self, error: Exception, model: Model) -> bool:
        """Whether the reader should retract the output and ask `model` again, after this error broke the stream."""
        budget, self.streaming = self.streaming, None
        failure = describe_failure(error)
        if not (budget and budget.config.after_output and failure and failure.code in TRANSIENT_CODES):
            return False
        return budget.spend_retry(error) or isinstance(model, FallbackModel)


class RetryBudget:
    """The retries that one model has left for one request."""

    def __init__(self, config: RetryConfig, breaker: CircuitBreaker) -> None:
        self.config = config
        self._breaker = breaker
        self._delays = backoff_delays(config)
        self._next_delay = 0.0
        self._final_error: Exception | None = None

    async def run(self, attempt: Callable[[], Awaitable[T]], until: Callable[[], bool] = lambda: False) -> T:
        """Call `attempt` until it succeeds, `until` holds or the budget is spent, which raises the last error again."""
        if self._final_error:
            raise self._final_error
        while True:
            if self._next_delay:
                await anyio.sleep(self._next_delay)
                self._next_delay = 0
            try:
                return await attempt()
            except Exception as error:
                if until() or not self.spend_retry(error):
                    raise

    def spend_retry(self, error: Exception) -> bool:
        """Take one retry for this error, and set the delay before it. False if the error must not be retried."""
        delay = next(self._delays, None) if is_transient(error) and not isinstance(error, BreakerOpen) else None
        if delay is not None and isinstance(error, ModelAPIError) and error.retry_after is not None:
            delay = error.retry_after if error.retry_after <= self.config.max_retry_after else None
        if delay is None or self._breaker.state != "closed":
            self._final_error = None if is_overflow(error) else error  # a shorter request may follow an overflow
            return False
        logger.info("%s failed with %s; trying again in %.1f s", self._breaker.name, type(error).__name__, delay)
        self._next_delay = delay
        return True


def backoff_delays(config: RetryConfig) -> Iterator[float]:
    """The delay before each retry. Jitter keeps runs that failed together from retrying together."""
    delay = config.initial_delay
    for _ in range(config.attempts - 1):
        delay = min(delay, config.max_delay)
        yield delay * random.uniform(1 - JITTER, 1)
        delay *= 2


class CircuitBreaker:
    """Blocks requests to a model that keeps failing. After a pause, one request probes whether it has recovered."""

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
    def guard(self, config: CircuitBreakerConfig) -> Generator[Callable[[], None]]:
        """Admit one request and record its outcome. A stream calls the yielded function at its first output.

        Raises:
            BreakerOpen: The request must not be sent.
        """
        request = self._admit()

        def on_output() -> None:
            if self._probe is request:  # other requests need not wait for the end of a long answer
                self._close()

        try:
            yield on_output
        except RunError:  # a budget or a limit stopped the request, which says nothing about the model
            raise
        except Exception as error:
            if is_local_shortage(error):
                raise
            if is_transient(error):
                self._record_failure(request, config)
            else:  # a model that refuses a request is up
                self._record_success(request)
            raise
        else:
            self._record_success(request)
        finally:
            if self._probe is request:  # the probe failed or was cancelled, so a later request probes
                self._probe = None

    def _admit(self) -> object:
        """Return a token that identifies the request."""
        request = object()
        if self._open_until is not None:
            wait = self._open_until - time.monotonic()
            if wait > 0 or self._probe:
                raise BreakerOpen(self.name, "Its circuit breaker is open", retry_after=max(math.ceil(wait), 1))
            self._probe = request
        return request

    def _counts(self, request: object) -> bool:
        """The outcome of a request that was in flight when the breaker opened is ignored."""
        return self._open_until is None or self._probe is request

    def _record_success(self, request: object) -> None:
        if self._counts(request):
            self._close()

    def _record_failure(self, request: object, config: CircuitBreakerConfig) -> None:
        if self._counts(request):
            self._failures += 1
            if self._probe is request or self._failures >= config.failures:
                self._open_until = time.monotonic() + config.reset_after
                logger.warning("%s keeps failing, and gets no requests for %g s", self.name, config.reset_after)

    def _close(self) -> None:
        self._failures, self._open_until, self._probe = 0, None, None


class CircuitBreakers:
    """A pool's circuit breakers: one for each model and address, shared by all agents that use them."""

    def __init__(self) -> None:
        self._by_model: dict[str, dict[str | None, CircuitBreaker]] = {}

    def for_model(self, config: ProviderModelConfig) -> CircuitBreaker:
        by_address = self._by_model.setdefault(config.identifier, {})
        # Names are logged and an address may hold a secret, so a model's further addresses are numbered instead.
        name = f"{config.identifier}#{len(by_address) + 1}" if by_address else config.identifier
        return by_address.setdefault(config.base_url, CircuitBreaker(name))

    def states(self) -> dict[str, BreakerState]:
        """The state of every model that has been built, by `provider:model`."""
        return {breaker.name: breaker.state for group in self._by_model.values() for breaker in group.values()}
