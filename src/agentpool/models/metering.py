"""A model wrapper that reserves the cost of each request before it is sent, and records both afterwards."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import asynccontextmanager
from copy import copy
from decimal import Decimal
from typing import Any, cast

from pydantic_ai import BinaryContent, FileUrl, RunContext, UploadedFile
from pydantic_ai.exceptions import ModelTimeoutError
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from agentpool.manifest.models import PriceConfig
from agentpool.messages import Usage, now
from agentpool.models.bounds import BoundedModel
from agentpool.models.lowlevel.stream_tap import current_tap
from agentpool.models.lowlevel.wrappers import LightWrapperModel
from agentpool.models.message_conversion import stored_usage
from agentpool.models.prices import ModelPricing, RequestSize
from agentpool.models.request_recorder import ProviderAttempt, current_recorder
from agentpool.spend.meter import current_meter, unpriced_error

_FREE = PriceConfig(input=Decimal(0), output=Decimal(0))
_WITHOUT_PROVIDER = ("function", "test")


class MeteredModel(LightWrapperModel):
    """Charges each request to the current meter. It sits below retries and fallbacks, so that it sees every attempt."""

    def __init__(self, wrapped: Model, pricing: ModelPricing) -> None:
        super().__init__(wrapped)
        self._pricing = pricing
        self._highest_overrun = 0.0
        """The highest cost of a request that cost more than its maximum. Later requests reserve at least this."""

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        async with self._charging(messages, model_settings, model_request_parameters) as received:
            received.append(response := await self.wrapped.request(messages, model_settings, model_request_parameters))
            return response

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        async with (
            self._charging(messages, model_settings, model_request_parameters) as received,
            self.wrapped.request_stream(messages, model_settings, model_request_parameters, run_context) as stream,
        ):
            try:
                yield stream
            finally:
                received.append(stream.get())

    @asynccontextmanager
    async def _charging(
        self, messages: list[ModelMessage], settings: ModelSettings | None, parameters: ModelRequestParameters
    ) -> AsyncGenerator[list[ModelResponse]]:
        """Surround one request. The block adds its response, whole or partial, to the yielded list."""
        received: list[ModelResponse] = []
        if (meter := current_meter.get()) is None:
            yield received
            return
        max_cost = self._max_cost(messages, settings, parameters) if meter.has_budget else None
        reservation, tap = await meter.reserve(max_cost), current_tap.get()
        was_accepted, failure, started_at = True, None, now()
        try:
            yield received
        except BaseException as error:
            has_output = any(response.parts or response.usage.total_tokens for response in received)
            was_accepted = has_output or isinstance(error, ModelTimeoutError) or not isinstance(error, Exception)
            failure = error
            raise
        finally:
            response = received[0] if received else ModelResponse([], state="incomplete")
            if not was_accepted:  # providers do not charge for a request that they refuse
                usage, is_estimate = Usage(requests=1, cost=0), False
            elif is_estimate := response.state in ("incomplete", "interrupted") or not response.usage.total_tokens:
                unparsed = tap.unparsed if tap else 0
                usage = self._estimate(response, _request_size(messages, parameters), unparsed)
            else:
                usage = self._priced(response.usage, response.model_name)
            if max_cost is not None and (usage.cost or 0) > max_cost:
                self._highest_overrun = max(self._highest_overrun, usage.cost or 0)
            meter.record(self.model_name, usage, reservation, is_estimate=is_estimate)
            if recorder := current_recorder.get():
                attempt = ProviderAttempt(
                    model=self.model_name,
                    messages=tuple(messages),
                    settings={**(self.settings or {}), **(settings or {})},
                    parameters=parameters,
                    response=response,
                    error=failure,
                    usage=usage,
                    is_estimate=is_estimate,
                    started_at=started_at,
                    ended_at=now(),
                    has_unparsed_text=bool(tap and tap.unparsed),
                )
                recorder.add(attempt)
        await meter.until_settled()
        if usage.cost is None and meter.has_budget:
            raise unpriced_error(self.model_name)

    def _max_cost(
        self, messages: list[ModelMessage], settings: ModelSettings | None, parameters: ModelRequestParameters
    ) -> float | None:
        """The most that a request can cost, if that is known. Raises `RunError` if its cost will not be known."""
        if not self._pricing.is_known:
            raise unpriced_error(self.model_name)
        if parameters.native_tools:  # the provider charges for their use, and adds their results to the input
            return None
        max_tokens = (settings or {}).get("max_tokens") or (self.settings or {}).get("max_tokens")
        cost = self._pricing.max_cost(_request_size(messages, parameters), max_tokens, self.context_window)
        return None if cost is None else max(cost, self._highest_overrun)

    def _estimate(self, response: ModelResponse, sent: RequestSize, unparsed: int) -> Usage:
        """The usage of a request whose provider did not report all of it. It is charged for all the same."""
        usage, written = copy(response.usage), _size_of(_contents([response]))
        usage.input_tokens = usage.input_tokens or sent.likely_tokens
        usage.output_tokens = max(usage.output_tokens, RequestSize(written.length + unparsed).likely_tokens)
        usage.unmeasured_requests = 0
        return self._priced(usage, response.model_name)

    def _priced(self, usage: RequestUsage, reported_name: str | None) -> Usage:
        if usage.cost is None:
            usage = copy(usage)
            usage.cost = self._pricing.cost(usage, reported_name)
        return stored_usage(usage)


def metered(model: Model, *, bounded: bool = True) -> Model:
    """A model that charges the current meter. The pool's own models already do; one from Python code is wrapped.

    With `bounded`, the wrapper also limits the time and the size of its responses.
    """
    if _is_metered(model):
        return model
    if isinstance(model, FallbackModel):
        model = copy(model)
        model.models = [metered(member) for member in model.models]
        return model
    price = _FREE if model.system in _WITHOUT_PROVIDER else None
    pricing = ModelPricing(model.model_name, model.system, model.base_url, price)
    return MeteredModel(BoundedModel(model) if bounded else model, pricing)


def _is_metered(model: Model) -> bool:
    if isinstance(model, FallbackModel):
        return all(map(_is_metered, model.models))
    return isinstance(model, MeteredModel) or (isinstance(model, WrapperModel) and _is_metered(model.wrapped))


def _request_size(messages: Sequence[ModelMessage], parameters: ModelRequestParameters) -> RequestSize:
    tools = (*parameters.function_tools, *parameters.output_tools)
    instructions = [part.content for part in parameters.instruction_parts or ()]
    definitions = [(tool.name, tool.description, tool.parameters_json_schema) for tool in tools]
    return _size_of(iter([*_contents(messages), *instructions, *definitions, parameters.output_object]))


def _contents(messages: Sequence[ModelMessage]) -> Iterator[object]:
    for message in messages:
        for part in message.parts:
            for name in ("content", "tool_name", "tool_call_id", "args"):
                value = getattr(part, name, None)
                yield from cast("Sequence[object]", value) if isinstance(value, list | tuple) else [value]


def _size_of(contents: Iterator[object]) -> RequestSize:
    length = files = 0
    for content in filter(None, contents):
        if isinstance(content, BinaryContent | FileUrl | UploadedFile):
            files += 1
        else:
            length += len(str(content).encode(errors="replace"))
    return RequestSize(length, files)
