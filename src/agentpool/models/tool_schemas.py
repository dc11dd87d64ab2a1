"""pydantic-ai rewrites each tool's schema for the provider before each request. The result never changes."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from pydantic_ai import ToolDefinition
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_core import PydanticSerializationError, from_json, to_json

REMEMBERED = 512
LONGEST = 16 * 1024
"""Clients send schemas too, so what is kept of them is bounded."""


def remember_tool_schemas(model: Model) -> None:
    """Have `model` rewrite each schema once, unless its class has a way of its own with them."""
    customize = model.customize_request_parameters
    if type(model).customize_request_parameters is not Model.customize_request_parameters:
        return

    @lru_cache(REMEMBERED)
    def rewritten(name: str, schema: bytes, strict: bool | None) -> tuple[bytes, bool | None]:
        tool = ToolDefinition(name=name, parameters_json_schema=from_json(schema), strict=strict)
        [tool] = customize(ModelRequestParameters(function_tools=[tool])).function_tools
        return to_json(tool.parameters_json_schema), tool.strict

    def customized(tool: ToolDefinition) -> ToolDefinition:
        try:
            if len(given := to_json(tool.parameters_json_schema)) <= LONGEST:
                schema, strict = rewritten(tool.name, given, tool.strict)
                return replace(tool, parameters_json_schema=from_json(schema), strict=strict)
        except (PydanticSerializationError, ValueError):  # nested too deeply for JSON, or not JSON at all
            pass
        return customize(ModelRequestParameters(function_tools=[tool])).function_tools[0]

    def customize_once(model_request_parameters: ModelRequestParameters) -> ModelRequestParameters:
        asked = model_request_parameters
        if asked.output_tools or asked.output_object:
            asked = customize(replace(asked, function_tools=[]))
        return replace(asked, function_tools=[customized(tool) for tool in model_request_parameters.function_tools])

    model.customize_request_parameters = customize_once
