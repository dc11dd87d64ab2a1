"""A model wrapper that completes and checks a provider's responses."""

from __future__ import annotations

import weakref
from collections.abc import AsyncGenerator, Callable
from contextlib import asynccontextmanager
from copy import copy
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.exceptions import ModelConnectionError
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from agentpool.models.lowlevel.wrappers import LightWrapperModel
from agentpool.models.prices import ModelPricing, reported_cost
from agentpool.models.settings import openai_api
from agentpool.models.tool_schemas import restore_call


class CheckedResponseModel(LightWrapperModel):
    """Adds the cost to each response, and maps its tool calls back to the tools' original schemas.

    With `require_ending`, it fails a stream that ends before the provider's closing event. pydantic-ai would use that
    partial answer as a complete one.
    """

    def __init__(self, wrapped: Model, pricing: ModelPricing, *, require_ending: bool) -> None:
        super().__init__(wrapped)
        self.pricing = pricing
        self._require_ending = require_ending
        self._may_report_cost = openai_api(wrapped) is not None
        if self._may_report_cost:
            _keep_reported_cost(wrapped)

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        response = await self.wrapped.request(messages, model_settings, model_request_parameters)
        return self._complete(response, model_request_parameters)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        parameters = model_request_parameters
        async with self.wrapped.request_stream(messages, model_settings, parameters, run_context) as stream:
            if self._may_report_cost and hasattr(stream, "_map_usage"):
                _keep_reported_cost(stream)
            get = _weakly_bound(stream.get)
            stream.get = lambda: self._complete(get(), parameters)
            yield stream
        if self._require_ending and _ended_early(stream):
            raise ModelConnectionError(self.model_name, "The stream ended before its closing event", phase="read")

    def _complete(self, response: ModelResponse, parameters: ModelRequestParameters) -> ModelResponse:
        tools = (*parameters.function_tools, *parameters.output_tools)
        response.parts = [restore_call(p, tools) if isinstance(p, ToolCallPart) else p for p in response.parts]
        if response.usage.cost is None and response.state != "incomplete":
            # A finished stream keeps the cost, so that it is priced once. Any other may still add to its usage.
            if response.state != "complete":
                response.usage = copy(response.usage)
            response.usage.cost = self.pricing.cost(response.usage, response.model_name)
        return response


def _ended_early(stream: StreamedResponse) -> bool:
    # A stream that its reader abandoned is incomplete too, and nothing public distinguishes the two.
    read_to_the_end = stream._finished  # pyright: ignore[reportPrivateUsage]
    # The Responses API can call a response incomplete for a reason other than a limit or a filter, or for none.
    unexplained = getattr(stream, "_status", None) == "incomplete" and stream.finish_reason is None
    return read_to_the_end and (stream.state == "incomplete" or unexplained) and not stream.cancelled


def _keep_reported_cost(model_or_stream: Any) -> None:
    """pydantic-ai reads `usage.cost` only from OpenRouter, and has no public hook for a response's raw usage."""
    map_usage = _weakly_bound(model_or_stream._map_usage)

    def map_usage_with_cost(response: Any) -> RequestUsage:
        usage: RequestUsage = map_usage(response)
        if usage.cost is None:
            usage.cost = reported_cost(response.usage)
        return usage

    model_or_stream._map_usage = map_usage_with_cost


def _weakly_bound(method: Any) -> Callable[..., Any]:
    """The method without a strong reference to its object, so that a wrapper stored on that object forms no cycle."""
    function, owner = method.__func__, weakref.ref(method.__self__)
    return lambda *arguments: function(owner(), *arguments)
