"""Tools' schemas on their way to a provider, and the model's calls on their way back."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any, cast

from pydantic_ai import ToolCallPart, ToolDefinition
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_core import PydanticSerializationError, from_json, to_json

from agentpool.models.schema_rules import fit, must_stay_open, reshape

REMEMBERED = 512
LONGEST = 16 * 1024
"""Clients send schemas too, so what is kept of them is bounded."""


def remember_tool_schemas(model: Model) -> None:
    """Have `model` reshape each schema before pydantic-ai rewrites it, and remember the result."""
    customize = model.customize_request_parameters
    rename = model.system in ("anthropic", "bedrock") or "claude" in model.model_name.lower()

    def reshaped(tool: ToolDefinition) -> ToolDefinition:
        schema = tool.parameters_json_schema
        strict = False if must_stay_open(schema) else tool.strict
        return replace(tool, parameters_json_schema=reshape(schema, rename=rename), strict=strict)

    def rewrite(tool: ToolDefinition) -> ToolDefinition:
        return customize(ModelRequestParameters(function_tools=[reshaped(tool)])).function_tools[0]

    @lru_cache(REMEMBERED)
    def rewritten(name: str, schema: bytes, strict: bool | None) -> tuple[bytes, bool | None]:
        tool = rewrite(ToolDefinition(name=name, parameters_json_schema=from_json(schema), strict=strict))
        return to_json(tool.parameters_json_schema), tool.strict

    def customized(tool: ToolDefinition) -> ToolDefinition:
        try:
            if len(given := to_json(tool.parameters_json_schema)) <= LONGEST:
                schema, strict = rewritten(tool.name, given, tool.strict)
                return replace(tool, parameters_json_schema=from_json(schema), strict=strict)
        except (PydanticSerializationError, ValueError):  # nested too deeply for JSON, or not JSON at all
            pass
        return rewrite(tool)

    def customize_once(model_request_parameters: ModelRequestParameters) -> ModelRequestParameters:
        asked = model_request_parameters
        if (output := asked.output_object) and output.strict is None and must_stay_open(output.json_schema):
            asked = replace(asked, output_object=replace(output, strict=False))
        if asked.output_tools or asked.output_object:
            asked = customize(replace(asked, function_tools=[], output_tools=[*map(reshaped, asked.output_tools)]))
        return replace(asked, function_tools=[customized(tool) for tool in model_request_parameters.function_tools])

    model.customize_request_parameters = customize_once


def fit_call(call: ToolCallPart, tools: Iterable[ToolDefinition]) -> ToolCallPart:
    """The call with its arguments fitted to its tool's real schema. One that needs no change keeps its exact text."""
    if (tool := next((tool for tool in tools if tool.name == call.tool_name), None)) is None:
        return call
    try:
        given: object = json.loads(call.args) if isinstance(call.args, str) else call.args
        if not isinstance(given, dict):
            return call
        fitted = fit(cast("dict[str, Any]", given), tool.parameters_json_schema)
    except (ValueError, RecursionError):  # validation tells the model what is wrong
        return call
    return call if fitted == given else replace(call, args=fitted)
