"""A client's JSON Schemas, and the arguments of its calls. Schemas are checked before a run exists."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Annotated, Any, cast

from pydantic import AfterValidator
from pydantic_ai import StructuredDict, UserError

from agentpool.messages import as_json

_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_DATA = ("const", "default", "enum", "examples")


def arguments_in(text: str) -> dict[str, Any]:
    """Providers refuse a history whose arguments are not an object, so anything else is wrapped in one."""
    try:
        value = as_json(json.loads(text or "{}"))
    except (ValueError, RecursionError):
        value = None
    return cast(dict[str, Any], value) if isinstance(value, dict) else {"arguments": text}


def self_contained(schema: dict[str, Any]) -> dict[str, Any]:
    """Raises `ValueError` for a reference that leads out of the schema, or nowhere."""
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    for reference in _references(schema):
        if not reference.startswith("#"):
            raise ValueError(f"A $ref must point inside its schema, and {reference!r} does not")
        try:
            Registry[Any]().with_resource("", DRAFT202012.create_resource(schema)).resolver().lookup(reference)
        except (Unresolvable, AttributeError, TypeError, ValueError):  # the rest come from malformed schemas
            raise ValueError(f"The $ref {reference!r} points at nothing") from None
    return schema


def _enforceable(schema: dict[str, Any]) -> dict[str, Any]:
    try:
        StructuredDict(schema, validate=True)
    except (UserError, AttributeError, KeyError, TypeError) as error:  # it trusts a schema's outline
        reason = str(error).replace("`StructuredDict(validate=True)`", "it").replace("`StructuredDict`", "it")
        raise ValueError(f"The schema cannot be used: {reason.partition(' See http')[0]}") from None
    return schema


def _references(schema: object) -> Iterator[str]:
    if isinstance(schema, list):
        for item in cast(list[object], schema):
            yield from _references(item)
    elif isinstance(schema, dict):
        for keyword, value in cast(dict[str, object], schema).items():
            if keyword in ("$ref", "$dynamicRef"):
                yield str(value)
            elif keyword in _NAMED_SCHEMAS and isinstance(value, dict):
                yield from _references(list(cast(dict[str, object], value).values()))
            elif keyword not in _DATA:
                yield from _references(value)


ToolSchema = Annotated[dict[str, Any], AfterValidator(self_contained)]
OutputSchema = Annotated[ToolSchema, AfterValidator(_enforceable)]
