"""Rewrites tools' JSON Schemas into a form that providers accept, and maps a model's arguments back.

One refused schema fails every request that offers the tool. A gateway hides which provider is behind it, so the rules
of all providers are applied together. Constraints that are relaxed here are still checked by the tool or its server.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, cast

from pydantic_ai import ToolCallPart, ToolDefinition
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_core import PydanticSerializationError, from_json, to_json

from agentpool.messages import as_dict, as_list

Schema = dict[str, Any]

# Clients send schemas too, so the cache is bounded in entries and in the bytes of each.
_CACHE_SIZE = 512
_MAX_CACHED_BYTES = 16 * 1024

_COMBINATORS = ("allOf", "anyOf", "oneOf")
_FORBIDDEN_AT_TOP = ("not", "enum", "const", "if", "then", "else")
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SINGLE_SCHEMAS = ("items", "additionalProperties", "contains", "not", "if", "then", "else", "propertyNames")
_TYPE_ALIASES = {name: name for name in ("object", "array", "string", "number", "integer", "boolean", "null")} | {
    "dict": "object",
    "list": "array",
    "str": "string",
    "file": "string",
    "float": "number",
    "int": "integer",
    "bool": "boolean",
}
_INVALID_NAME_CHARACTER = re.compile(r"[^a-zA-Z0-9_.-]")
_MAX_NAME_LENGTH = 64


def adapt_tool_schemas(model: Model) -> None:
    """Make `model` rewrite each tool's schema by our rules and then by pydantic-ai's, and cache the result."""
    customize = model.customize_request_parameters
    rename = model.system in ("anthropic", "bedrock") or "claude" in model.model_name.lower()

    def portable(tool: ToolDefinition) -> ToolDefinition:
        schema = tool.parameters_json_schema
        strict = False if _must_stay_open(schema) else tool.strict
        return replace(tool, parameters_json_schema=_portable_schema(schema, rename=rename), strict=strict)

    def rewrite(tool: ToolDefinition) -> ToolDefinition:
        return customize(ModelRequestParameters(function_tools=[portable(tool)])).function_tools[0]

    @lru_cache(_CACHE_SIZE)
    def rewrite_json(name: str, schema: bytes, strict: bool | None) -> tuple[bytes, bool | None]:
        tool = rewrite(ToolDefinition(name=name, parameters_json_schema=from_json(schema), strict=strict))
        return to_json(tool.parameters_json_schema), tool.strict

    def rewrite_cached(tool: ToolDefinition) -> ToolDefinition:
        with suppress(PydanticSerializationError, ValueError):  # nested too deeply for JSON, or not JSON at all
            if len(encoded := to_json(tool.parameters_json_schema)) <= _MAX_CACHED_BYTES:
                schema, strict = rewrite_json(tool.name, encoded, tool.strict)
                # pydantic-ai would copy the tool once more, to remove a return schema that is not sent.
                returns = tool.return_schema if tool.include_return_schema else None
                return replace(tool, parameters_json_schema=from_json(schema), strict=strict, return_schema=returns)
        return rewrite(tool)

    def customize_request_parameters(model_request_parameters: ModelRequestParameters) -> ModelRequestParameters:
        parameters, tools = model_request_parameters, model_request_parameters.function_tools
        if (output := parameters.output_object) and output.strict is None and _must_stay_open(output.json_schema):
            parameters = replace(parameters, output_object=replace(output, strict=False))
        if parameters.output_tools or parameters.output_object:
            output_tools = [portable(tool) for tool in parameters.output_tools]
            parameters = customize(replace(parameters, function_tools=[], output_tools=output_tools))
        return replace(parameters, function_tools=[rewrite_cached(tool) for tool in tools])

    model.customize_request_parameters = customize_request_parameters


def restore_call(call: ToolCallPart, tools: Iterable[ToolDefinition]) -> ToolCallPart:
    """Map a call's arguments back to its tool's original schema. A call that needs no change keeps its exact text."""
    if (tool := next((tool for tool in tools if tool.name == call.tool_name), None)) is None:
        return call
    try:
        given: object = json.loads(call.args) if isinstance(call.args, str) else call.args
        if not isinstance(given, dict):
            return call
        restored = _restore_arguments(cast(Schema, given), tool.parameters_json_schema)
    except (ValueError, RecursionError):  # validation reports the mistake to the model
        return call
    return call if restored == given else replace(call, args=restored)


def _portable_schema(schema: Schema, *, rename: bool) -> Schema:
    """A copy whose top level is one plain object. `rename` replaces parameter names that Anthropic refuses."""
    result = _normalize(_flatten(schema, schema))
    if rename and (names := _safe_names(result["properties"])):
        result["properties"] = {names.get(name, name): value for name, value in result["properties"].items()}
        if "required" in result:
            result["required"] = [names.get(name, name) for name in result["required"]]
    return result


def _must_stay_open(schema: Schema) -> bool:
    """Whether strict mode, which closes each object to its own `properties`, would refuse arguments that are valid."""
    if "properties" not in schema and schema.get("additionalProperties") is not False:
        return True
    return _has_open_object(schema, is_top=True)


def _restore_arguments(arguments: Schema, schema: Schema) -> Schema:
    """The arguments for the original `schema`, given those for its portable form."""
    flat = _flatten(schema, schema)
    originals = {safe: name for name, safe in _safe_names(flat["properties"]).items() if name not in arguments}
    arguments = {originals.get(name, name): value for name, value in arguments.items()}
    if any(key in schema for key in _COMBINATORS):  # models fill the other alternatives' parameters with blanks
        given = {name: value for name, value in arguments.items() if value not in (None, "", [], {})}
        if given != arguments and not _is_valid(arguments, schema) and _is_valid(given, schema):
            return given
    return _coerce(arguments, flat, schema)


def _safe_names(names: Iterable[str]) -> dict[str, str]:
    """A distinct replacement for each name that Anthropic refuses, such as `filter[name]` or `$top`."""
    taken, replacements = set(names), dict[str, str]()
    for name in sorted(taken):
        stem = safe = _INVALID_NAME_CHARACTER.sub("_", name)[:_MAX_NAME_LENGTH] or "_"
        if safe == name:
            continue
        number = 1
        while safe in taken:
            number += 1
            safe = f"{stem[: _MAX_NAME_LENGTH - 8]}_{number}"
        taken.add(safe)
        replacements[name] = safe
    return replacements


def _flatten(schema: Schema, root: Schema, resolved: dict[str, Schema] | None = None) -> Schema:
    """Merge the schemas that `schema` combines into one object, which requires what every alternative requires."""
    result = {key: value for key, value in schema.items() if key not in ("$ref", *_COMBINATORS, *_FORBIDDEN_AT_TOP)}
    properties, required = dict(as_dict(schema.get("properties"))), _str_items(schema.get("required"))
    resolved = {} if resolved is None else resolved  # a memo, or nested references take exponential time
    parts = [_flatten(part, root, resolved) for part in _dict_items(schema.get("allOf"))]
    if isinstance(reference := schema.get("$ref"), str):
        if reference not in resolved:
            resolved[reference] = {"properties": {}}  # ends the recursion of a schema that refers to itself
            resolved[reference] = _flatten(_resolve(reference, root), root, resolved)
        parts.insert(0, resolved[reference])
    for part in parts:
        for name, value in part["properties"].items():
            properties[name] = as_dict(value) | as_dict(properties.get(name))
        required += part.get("required", [])
        result = {key: part[key] for key in ("description", "additionalProperties") if key in part} | result
    for key in ("anyOf", "oneOf"):
        objects = [
            part for part in _dict_items(schema.get(key)) if "object" in (_allowed_types(part, root) or {"object"})
        ]
        if not (branches := [_flatten(part, root, resolved) for part in objects]):
            continue
        for name in dict.fromkeys(name for branch in branches for name in branch["properties"]):
            values = [as_dict(branch["properties"][name]) for branch in branches if name in branch["properties"]]
            forms = _distinct(form for value in values for form in _alternatives(value))
            properties.setdefault(name, forms[0] if len(forms) == 1 else {"anyOf": forms})
        requirements = [branch.get("required", []) for branch in branches]
        required += [name for name in requirements[0] if all(name in names for names in requirements)]
        if len(branches) > 1:
            _extend_description(
                result, f"Give the parameters of one of these forms: {'; '.join(map(_describe_branch, branches))}."
            )
    result |= {"type": "object", "properties": properties}
    if required:
        result["required"] = _distinct(required)
    return result


def _alternatives(schema: Schema) -> list[Any]:
    return (schema.keys() == {"anyOf"} and as_list(schema["anyOf"])) or [schema]


def _describe_branch(branch: Schema) -> str:
    required = branch.get("required", [])

    def describe(name: str) -> str:
        value = as_dict(branch["properties"].get(name))
        choices = [value["const"]] if "const" in value else as_list(value.get("enum"))
        fixed = f"={json.dumps(choices[0])}" if len(choices) == 1 else ""
        return name + fixed + ("" if name in required else " (optional)")

    return ", ".join(map(describe, dict.fromkeys([*required, *branch["properties"]]))) or "none"


def _normalize(schema: Schema) -> Schema:
    """Rewrite older spellings as JSON Schema 2020-12, and add the keywords that providers require."""
    result = {key: value for key, value in schema.items() if value is not None or key in ("default", "const")}
    if isinstance(result.get("items"), list):
        result["prefixItems"], result["items"] = result["items"], as_dict(result.pop("additionalItems", None))
    for key in result.keys() & _MAPS_OF_SCHEMAS:
        members = as_dict(result[key]).items()
        result[key] = {name: _normalize(as_dict(value)) for name, value in members if value is not False}
    for key in result.keys() & {*_COMBINATORS, "prefixItems"}:
        if members := [_normalize(as_dict(value)) for value in as_list(result[key]) if value is not False]:
            result[key] = members
        else:
            del result[key]
    for key in result.keys() & _SINGLE_SCHEMAS:
        if not isinstance(result[key], bool):
            result[key] = _normalize(as_dict(result[key]))
    _normalize_constraints(result)
    return result


def _normalize_constraints(result: Schema) -> None:
    if "type" in result:
        if types := _declared_types(result):
            result["type"] = types if isinstance(result["type"], list) else types[0]
        else:
            del result["type"]
        if "array" in types:
            result.setdefault("items", {})
    if "required" in result:
        required: object = result["required"]
        if required == [] or _str_items(required):
            result["required"] = _distinct(_str_items(required))
        else:
            del result["required"]
    for name in result.get("required", ()) if "properties" in result else ():
        result["properties"].setdefault(name, {})
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(result.get(exclusive), bool) and result.pop(exclusive) and bound in result:
            result[exclusive] = result.pop(bound)
    if result.get("enum") == []:
        del result["enum"]
    if "pattern" in result and not _is_portable_pattern(result["pattern"]):
        _extend_description(result, f"Must match {result.pop('pattern')}")


def _is_portable_pattern(pattern: Any) -> bool:
    """OpenAI checks a pattern with Python's `re`, which lacks Unicode properties and ECMAScript's named groups."""
    try:
        re.compile(pattern)
    except (re.error, TypeError, OverflowError):
        return False
    return True


def _has_open_object(schema: Schema, *, is_top: bool = False) -> bool:
    if len(as_list(schema.get("allOf"))) > 1:
        return True
    is_open = (is_top or "object" in _declared_types(schema)) and schema.get("additionalProperties") is not False
    has_unlisted = schema.keys() & {*_COMBINATORS, "patternProperties"} or not (is_top or schema.get("properties"))
    return bool(is_open and has_unlisted) or any(map(_has_open_object, _subschemas(schema)))


def _subschemas(schema: Schema) -> Iterator[Schema]:
    for key in _MAPS_OF_SCHEMAS:
        yield from _dict_items([*as_dict(schema.get(key)).values()])
    for key in (*_COMBINATORS, "prefixItems"):
        yield from _dict_items(schema.get(key))
    yield from _dict_items([schema.get(key) for key in _SINGLE_SCHEMAS])


def _coerce(value: Any, schema: Schema, root: Schema) -> Any:
    """Drop nulls that mean an omitted parameter, and parse objects and arrays that the model sent as strings."""
    types = _allowed_types(schema, root)
    if isinstance(value, str) and "string" not in types and types & {"object", "array"}:
        with suppress(ValueError):
            data: object = json.loads(value)
            if ("object" in types and isinstance(data, dict)) or ("array" in types and isinstance(data, list)):
                value = cast(Any, data)
    if isinstance(value, list):
        return [_coerce(item, as_dict(schema.get("items")), root) for item in cast("list[Any]", value)]
    if not isinstance(value, dict):
        return value
    flat, result = _flatten(schema, root), Schema()
    for name, item in cast(Schema, value).items():
        own = as_dict(flat["properties"].get(name))
        if item is not None or name in flat.get("required", ()) or "null" in (_allowed_types(own, root) or {"null"}):
            result[name] = _coerce(item, own, root) if own else item
    return result


def _allowed_types(schema: Schema, root: Schema, seen: set[str] | None = None) -> set[str]:
    """The types that `schema` allows. Empty if it does not restrict the type."""
    types, seen = set(_declared_types(schema)), set[str]() if seen is None else seen
    if not types and isinstance(reference := schema.get("$ref"), str) and reference not in seen:
        seen.add(reference)
        types = _allowed_types(_resolve(reference, root), root, seen)
    if not types:
        branches = [
            _allowed_types(part, root, seen) for key in ("anyOf", "oneOf") for part in _dict_items(schema.get(key))
        ]
        types = set[str]().union(*branches) if all(branches) else set[str]()
    return types | {"null"} if types and schema.get("nullable") else types


def _declared_types(schema: Schema) -> list[str]:
    names = _str_items(schema.get("type")) or _str_items([schema.get("type")])
    return _distinct(_TYPE_ALIASES[name.lower()] for name in names if name.lower() in _TYPE_ALIASES)


def _is_valid(arguments: Schema, schema: Schema) -> bool:
    from jsonschema import Draft202012Validator
    from referencing import Registry

    validator: Any = Draft202012Validator(schema, registry=Registry())  # an empty registry fetches nothing
    try:
        return validator.is_valid(arguments)
    except Exception:  # a malformed schema raises errors of any class
        return False


def _resolve(reference: str, root: Schema) -> Schema:
    """The target of a local reference, or else the empty schema, which allows anything."""
    start, *steps = reference.split("/")
    found = root if start == "#" else {}
    for step in steps:
        found = as_dict(found.get(step.replace("~1", "/").replace("~0", "~")))
    return found


def _extend_description(schema: Schema, note: str) -> None:
    schema["description"] = f"{schema.get('description') or ''} {note}".lstrip()


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list({json.dumps(value, sort_keys=True, default=str): value for value in values}.values())


def _dict_items(value: object) -> list[Schema]:
    return [cast(Schema, item) for item in as_list(value) if isinstance(item, dict)]


def _str_items(value: object) -> list[str]:
    return [item for item in as_list(value) if isinstance(item, str)]
