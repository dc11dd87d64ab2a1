"""A model that follows rules from the manifest, for trying a client or a manifest without a key."""

from __future__ import annotations

import json
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import anyio
from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    TextContent,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models import Model
from pydantic_ai.models.function import AgentInfo, DeltaThinkingPart, DeltaToolCall, FunctionModel

from agentpool.manifest import ScriptedModelConfig, ScriptedRule
from agentpool.messages import HANDOFF_TOOL

_ECHO_RULE = ScriptedRule(reply="This is the scripted model, and none of its rules matches. You said: {input}")
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
# pydantic-ai sends validation errors to the model as user messages with these tags.
_RETRY_PROMPT = re.compile(r"<pyai:(validation_errors|retry_feedback)>")

_Part = TextPart | ThinkingPart | ToolCallPart
_Delta = str | dict[int, DeltaThinkingPart] | dict[int, DeltaToolCall]


def scripted_model(config: ScriptedModelConfig) -> Model:
    async def respond(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
        return ModelResponse(parts=_response_parts(config.rules, messages, info))

    async def stream(messages: list[ModelMessage], info: AgentInfo) -> AsyncIterator[_Delta]:
        for index, part in enumerate(_response_parts(config.rules, messages, info)):
            for delta in _deltas(index, part):
                yield delta
                await anyio.sleep(config.delay)

    return FunctionModel(respond, stream_function=stream, model_name="scripted")


def _response_parts(rules: Sequence[ScriptedRule], messages: list[ModelMessage], info: AgentInfo) -> list[_Part]:
    prompt, results = _current_turn(messages)
    rule, found = next(
        (rule, found) for rule in (*rules, _ECHO_RULE) if (found := re.search(rule.match or "", prompt, re.IGNORECASE))
    )
    values = {"input": prompt, "result": "\n".join(results), **found.groupdict("")}
    parts: list[_Part] = []
    if rule.reasoning and not results:
        parts.append(ThinkingPart(_fill_template(rule.reasoning, values)))
    if rule.call and not results:
        schemas = {tool.name: tool.parameters_json_schema for tool in info.function_tools}
        for call in rule.call:
            parts.append(ToolCallPart(call.tool, _fill_template(call.arguments, values, schemas.get(call.tool))))
    elif not isinstance(rule.reply, dict):
        parts.append(TextPart(_fill_template(rule.reply or ("{result}" if rule.call else "{input}"), values)))
    elif tool := next(iter(info.output_tools), None):
        parts.append(ToolCallPart(tool.name, _fill_template(rule.reply, values, tool.parameters_json_schema)))
    else:
        output = info.model_request_parameters.output_object
        reply = _fill_template(rule.reply, values, output.json_schema if output else None)
        parts.append(TextPart(json.dumps(reply, ensure_ascii=False)))
    return parts


def _current_turn(messages: list[ModelMessage]) -> tuple[str, list[str]]:
    """The text of the last user message, and the tool results that follow it and any handoff."""
    results: list[str] = []
    is_own = True
    for part in (part for message in reversed(messages) for part in reversed(message.parts)):
        if isinstance(part, ToolReturnPart):
            is_own &= (part.tool_name, part.outcome) != (HANDOFF_TOOL, "success")
            if is_own:
                results.insert(0, part.model_response_str())
        elif isinstance(part, UserPromptPart) and not _RETRY_PROMPT.search(text := _prompt_text(part)):
            return text, results
    return "", results


def _prompt_text(part: UserPromptPart) -> str:
    items = [part.content] if isinstance(part.content, str) else part.content
    texts = (item.content if isinstance(item, TextContent) else item for item in items)
    return "\n".join(text for text in texts if isinstance(text, str))


def _fill_template(template: Any, values: Mapping[str, str], schema: Mapping[str, Any] | None = None) -> Any:
    """Replace the placeholders at any depth. Text becomes a number or a boolean where `schema` asks for one."""
    schema = schema if isinstance(schema, Mapping) else {}
    if isinstance(template, dict):
        fields, properties = cast("dict[str, Any]", template), schema.get("properties", {})
        return {key: _fill_template(item, values, properties.get(key)) for key, item in fields.items()}
    if isinstance(template, list):
        return [_fill_template(item, values, schema.get("items")) for item in cast("list[Any]", template)]
    if not isinstance(template, str):
        return template
    text = _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), template)
    if schema.get("type") in ("integer", "number", "boolean"):
        with suppress(ValueError):
            return json.loads(text)
    return text


def _deltas(index: int, part: _Part) -> list[_Delta]:
    match part:
        case TextPart():
            return [*_split_words(part.content)]
        case ThinkingPart():
            return [{index: DeltaThinkingPart(content=word)} for word in _split_words(part.content)]
        case ToolCallPart():
            return [{index: DeltaToolCall(part.tool_name, part.args_as_json_str(), tool_call_id=part.tool_call_id)}]


def _split_words(text: str) -> list[str]:
    return re.findall(r"\s*\S+|\s+", text) or [""]
