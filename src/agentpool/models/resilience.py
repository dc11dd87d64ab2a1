"""The one layer that repeats a model's failed requests. It is a model itself, so it holds wherever one is used."""

from __future__ import annotations

import logging
import random
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypeVar

import anyio
from pydantic_ai import RunContext
from pydantic_ai._fallback import request_stream_until_first_event
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from agentpool.manifest.resilience import ResilienceConfig, RetryConfig
from agentpool.models.breakers import Breaker
from agentpool.models.failures import BreakerOpen, is_transient

logger = logging.getLogger(__name__)

T = TypeVar("T")

JITTER = 0.25


def backoff(config: RetryConfig) -> Iterator[float]:
    """The wait before each retry. Each is cut by a random share, so that runs that failed together part ways."""
    delay = config.initial_delay
    for _ in range(config.attempts - 1):
        delay = min(delay, config.max_delay)
        yield delay * random.uniform(1 - JITTER, 1)
        delay *= 2


class ResilientModel(WrapperModel):
    """A stream is repeated only until its first output, since many clients cannot take back what they have shown."""

    def __init__(self, wrapped: Model, config: ResilienceConfig, breaker: Breaker) -> None:
        super().__init__(wrapped)
        self._config = config
        self._breaker = breaker

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        async def attempt() -> ModelResponse:
            with self._breaker.request(self._config.circuit_breaker):
                return await self.wrapped.request(messages, model_settings, model_request_parameters)

        return await self._retrying(attempt)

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
                if not stream.get().parts:  # it is over already, and closing it now tells whether it was cut short
                    return stream, AsyncExitStack()
                responding()
                return stream, stack.pop_all()

        stream, stack = await self._retrying(attempt)
        async with stack:
            yield stream

    async def _retrying(self, attempt: Callable[[], Awaitable[T]]) -> T:
        for delay in backoff(self._config.retry):
            try:
                return await attempt()
            except Exception as error:
                if (wait := self._wait_after(error, delay)) is None:
                    raise
                logger.info("%s failed with %s; trying again in %.1f s", self._breaker.name, type(error).__name__, wait)
            await anyio.sleep(wait)
        return await attempt()

    def _wait_after(self, error: Exception, delay: float) -> float | None:
        """How long to wait before the next attempt, or None if there is to be none."""
        if isinstance(error, BreakerOpen) or not is_transient(error) or self._breaker.state != "closed":
            return None
        if not isinstance(error, ModelAPIError) or error.retry_after is None:
            return delay
        return error.retry_after if error.retry_after <= self._config.retry.max_retry_after else None
