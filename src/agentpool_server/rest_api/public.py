"""The core's dataclasses as clients see them, in data and in schema: without what is private."""

from __future__ import annotations

import base64
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, cast

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from agentpool.messages import ProviderPart, as_json

_PRIVATE = {"agentpool.messages": "native", "agentpool.interrupts": "key"}
"""By module, so that a user's own data keeps fields of these names."""


def public(value: Any) -> Any:
    """Plain JSON data."""
    match value:
        case str() | int() | None:
            return value
        case bytes():
            return base64.b64encode(value).decode()
        case tuple() | list():
            return [public(item) for item in cast(list[Any], value) if not isinstance(item, ProviderPart)]
        case _ if is_dataclass(value):
            return {name: public(getattr(value, name)) for name in _public_fields(type(value))}
        case _:
            return as_json(value)


@cache
def _public_fields(kind: Any) -> list[str]:
    return [field.name for field in fields(kind) if field.name != _PRIVATE.get(kind.__module__)]


class PublicSchema(GenerateJsonSchema):
    """Describes what `public` gives."""

    def dataclass_schema(self, schema: core_schema.DataclassSchema) -> JsonSchemaValue:
        described = super().dataclass_schema(schema)
        names = _public_fields(schema["cls"])
        properties = {name: described["properties"][name] for name in names}
        return {**described, "properties": properties, "required": names}

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        choices = {tag: choice for tag, choice in schema["choices"].items() if tag != "opaque"}
        return super().tagged_union_schema({**schema, "choices": choices})

    def bytes_schema(self, schema: core_schema.BytesSchema) -> JsonSchemaValue:
        return {"type": "string", "contentEncoding": "base64"}

    def field_title_should_be_set(self, schema: object) -> bool:
        return False
