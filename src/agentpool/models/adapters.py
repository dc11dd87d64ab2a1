"""Completes a provider's responses: adds their cost, and fits their tool calls to the tools' real schemas."""

from __future__ import annotations

import weakref
from collections.abc import AsyncGenerator, Callable
from contextlib import asynccontextmanager
from copy import copy
from dataclasses import replace
from decimal import Decimal
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from agentpool.models.prices import ModelPricing, reported_cost
from agentpool.models.tool_schemas import fit_call


class ResponseAdapterModel(WrapperModel):
    def __init__(self, wrapped: Model, pricing: ModelPricing, *, speaks_openai: bool) -> None:
        super().__init__(wrapped)
        self._pricing = pricing
        self._speaks_openai = speaks_openai
        if speaks_openai:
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
        async with super().request_stream(messages, model_settings, model_request_parameters, run_context) as stream:
            if self._speaks_openai and hasattr(stream, "_map_usage"):
                _keep_reported_cost(stream)
            get = _weakly_bound(stream.get)
            stream.get = lambda: self._complete(get(), model_request_parameters)
            yield stream

    def _complete(self, response: ModelResponse, parameters: ModelRequestParameters) -> ModelResponse:
        tools = (*parameters.function_tools, *parameters.output_tools)
        response.parts = [fit_call(part, tools) if isinstance(part, ToolCallPart) else part for part in response.parts]
        if response.usage.cost is None and response.state != "incomplete":
            response.usage = copy(response.usage)  # a stream goes on adding to its own
            response.usage.cost = self._cost_of(response)
        return response

    def _cost_of(self, response: ModelResponse) -> Decimal | None:
        """A name such as an Azure deployment's has no listed price, but the name in its responses may."""
        pricing = self._pricing
        if pricing.price is None and response.model_name and response.model_name != pricing.name:
            cost = replace(pricing, name=response.model_name).cost_of(response.usage)
            if cost is not None:
                return cost
        return pricing.cost_of(response.usage)


def _keep_reported_cost(reader: Any) -> None:
    """pydantic-ai reads `usage.cost` only from OpenRouter, and has no public hook for a response's raw usage."""
    map_usage = _weakly_bound(reader._map_usage)

    def with_cost(response: Any) -> RequestUsage:
        usage: RequestUsage = map_usage(response)
        if usage.cost is None:
            usage.cost = reported_cost(response.usage)
        return usage

    reader._map_usage = with_cost


def _weakly_bound(method: Any) -> Callable[..., Any]:
    """For a replacement that is stored on the method's own object, which would otherwise make a reference cycle."""
    function, owner = method.__func__, weakref.ref(method.__self__)
    return lambda *arguments: function(owner(), *arguments)
