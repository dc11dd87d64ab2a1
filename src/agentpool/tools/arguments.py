"""A tool call's arguments as approval rules see them: the values that will run, named as in the tool's schema."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from decimal import Decimal
from enum import Enum
from typing import Any, cast

from pydantic import BaseModel, ValidationError
from pydantic_ai import Tool
from pydantic_core import SchemaValidator, core_schema

from agentpool.messages import as_json, parse_if_json

Schema = Mapping[str, Any]

_SCALAR_READERS = {
    "integer": SchemaValidator(core_schema.int_schema()),
    "number": SchemaValidator(core_schema.float_schema(allow_inf_nan=False)),
    "boolean": SchemaValidator(core_schema.bool_schema()),
}
_JSON_TYPES: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def plain_arguments(validated: Mapping[str, Any], tool: Tool[Any] | None) -> dict[str, Any]:
    """Validated arguments as plain data. `tool` is the function that takes them, if it is known."""
    if tool is None:
        return _plain(validated)
    signature = tool.function_schema
    if signature.single_arg_name:  # the schema shows the fields of a function's only model as its arguments
        return _plain(validated[signature.single_arg_name])
    aliases = {name: alias for alias, name in signature.parameter_names.items()}
    return {aliases.get(name, name): _plain(value) for name, value in validated.items()}


def conform(arguments: Mapping[str, Any], schema: Schema, *, defaults: bool = False) -> dict[str, Any]:
    """The arguments as a lenient server would read them: `"60"` as 60 for a number, and a misplaced null as absent.

    With `defaults`, the absent ones are filled in from the schema.
    """
    return _conform(dict(arguments), _subschemas([schema], schema), schema, defaults)


def schema_like(arguments: Mapping[str, Any]) -> Schema:
    """The schema that requires these arguments, each with its present type. A null may become anything."""
    types = {name: _json_type(value) for name, value in arguments.items() if value is not None}
    widened = {name: ["integer", "number"] if kind in ("integer", "number") else kind for name, kind in types.items()}
    properties = {name: {"type": kind} for name, kind in widened.items() if kind}
    return {"type": "object", "properties": properties, "required": list(arguments)}


def _plain(value: Any) -> Any:
    """Unlike in JSON, a decimal stays a number."""
    match value:
        case Enum():
            return _plain(value.value)
        case None | bool() | int() | float() | str():
            return value
        case Decimal():
            return float(value)
        case BaseModel() if not type(value).__pydantic_root_model__:
            aliases = {name: field.alias for name, field in type(value).model_fields.items()}
            return {aliases.get(name) or name: _plain(item) for name, item in value}
        case BaseModel():
            return _plain(dict(value)["root"])
        case Mapping():
            return {str(_plain(key)): _plain(item) for key, item in cast("Mapping[Any, Any]", value).items()}
        case list() | tuple() | set() | frozenset():
            return [_plain(item) for item in cast("Iterable[Any]", value)]
        case _ if is_dataclass(value):
            return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
        case _:
            return as_json(value)


def _conform(value: Any, schemas: list[Schema], root: Schema, defaults: bool) -> Any:
    if not schemas:
        return value
    value = _coerce(value, _type_names(schemas))
    if isinstance(value, list):
        items = _subschemas((schema.get("items") for schema in schemas), root)
        return [_conform(item, items, root, defaults) for item in cast("list[Any]", value)]
    if not isinstance(value, dict):
        return value
    shapes: list[Schema] = [schema["properties"] for schema in schemas if isinstance(schema.get("properties"), dict)]
    others = [schema.get("additionalProperties") for schema in schemas]
    conformed: dict[str, Any] = {}
    for name, item in cast("dict[str, Any]", value).items():
        inner = _subschemas([shape[name] for shape in shapes if name in shape] or others, root)
        if item is not None or not (types := _type_names(inner)) or "null" in types:
            conformed[name] = _conform(item, inner, root, defaults)
    if defaults and len(shapes) == 1:  # among several shapes, it is not known whose defaults apply
        described = ((name, inner) for name, each in shapes[0].items() for inner in _subschemas([each], root)[:1])
        return {name: inner["default"] for name, inner in described if "default" in inner} | conformed
    return conformed


def _subschemas(schemas: Iterable[object], root: Schema) -> list[Schema]:
    """These schemas, and those that they combine or refer to."""
    found = [cast(Schema, schema) for schema in schemas if isinstance(schema, dict)]
    seen = set(map(id, found))
    for part in found:
        combined = [part.get(keyword) for keyword in ("anyOf", "oneOf", "allOf")]
        inner = [each for group in combined if isinstance(group, list) for each in cast("list[object]", group)]
        for each in (*inner, _referenced(part.get("$ref"), root)):
            if id(each) not in seen and isinstance(each, dict):
                found.append(cast(Schema, each))
                seen.add(id(found[-1]))
    return found


def _referenced(reference: object, root: Schema) -> object:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: object = root
    for name in reference.split("/")[1:]:
        target = cast(Schema, target).get(name) if isinstance(target, dict) else None
    return target


def _type_names(schemas: Iterable[Schema]) -> set[str]:
    declared = (schema.get("type") for schema in schemas)
    groups = (cast("list[object]", each) if isinstance(each, list) else [each] for each in declared)
    return {name for group in groups for name in group if isinstance(name, str)}


def _json_type(value: object) -> str | None:
    return _JSON_TYPES.get(type(value))


def _coerce(value: Any, types: set[str]) -> Any:
    """The value in one of these JSON types, or unchanged if it has one already or cannot be read as one."""
    own = _json_type(value)
    if own in types or (own == "integer" and "number" in types):
        return value
    for name, reader in _SCALAR_READERS.items():
        if name in types:
            with suppress(ValidationError):
                return reader.validate_python(value)
    if types & {"array", "object"} and _json_type(parsed := parse_if_json(value)) in types:
        return parsed
    return value
