"""The OpenAPI 3.1 document of a route table."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Iterator
from copy import deepcopy
from functools import cache
from importlib.metadata import version
from typing import Annotated, Any

from pydantic import BaseModel, Discriminator, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, JsonSchemaValue
from pydantic_core import core_schema

from agentpool.events import Event
from agentpool.service import AnyNode
from agentpool_server.rest_api.operations import (
    PREFIX,
    PROBLEM,
    CsvOption,
    JsonLines,
    Problem,
    RestOperation,
    by_path,
    public_fields,
)
from agentpool_server.rest_api.runs import InterruptsOpen, StreamCut
from agentpool_server.shared.streams import EventStream

Schema = dict[str, Any]

_REF = "#/components/schemas/{model}"
_INVOKE = PREFIX + "/agents/{name}/invoke"
_SUCCESSES = {
    200: "Done.",
    201: "Created.",
    202: "The run has not ended: it is queued, running or waiting.",
    204: "There is nothing to send.",
}
_ERRORS = {
    400: "The request is malformed. `detail` names the field.",
    401: "The server has `server.auth`, and the credential is missing, wrong or expired.",
    403: "The host, the origin or the caller is not allowed.",
    404: "Something that the request names does not exist, or is someone else's.",
    413: "The body is over `server.max_body_size`.",
    429: "A rate limit is used up, or a queue is full. `Retry-After` says how long to wait.",
    503: "The server is shutting down, or cannot use its database.",
}
_MODEL_ERRORS = {
    422: "A budget was used up.",
    502: "The model failed, or gave no valid answer.",
    504: "The model took too long.",
}
_FRAME = {
    "type": "object",
    "required": ["event", "data"],
    "properties": {
        "id": {"type": "string", "description": "The cursor to resume from."},
        "event": {"type": "string", "description": "The event's `type`."},
        "data": {
            "type": "string",
            "contentMediaType": "application/json",
            "contentSchema": {"$ref": _REF.format(model="Event")},
        },
    },
}


@cache
def document_of(operations: tuple[RestOperation, ...]) -> Schema:
    schemas, components = _schemas(operations)
    return {
        "openapi": "3.1.0",
        "info": {"title": "agentpool", "version": version("agentpool")},
        "paths": {
            path: {operation.method.lower(): _describe_operation(operation, schemas) for operation in group}
            for path, group in by_path(operations).items()
        },
        "components": {"schemas": components},
    }


def with_contracts(document: Schema, nodes: Iterable[AnyNode]) -> Schema:
    """The document, with an `invoke` path of its own for each node that has a request or response model."""
    paths, components = dict(document["paths"]), dict(document["components"]["schemas"])

    def narrowed(general: Schema, key: str, model: type[BaseModel], mode: JsonSchemaMode, node: str) -> Schema:
        # Two folders may have models of one name.
        schema = model.model_json_schema(ref_template=_REF.format(model=f"{node}.{{model}}"), mode=mode)
        components.update({f"{node}.{name}": part for name, part in schema.pop("$defs", {}).items()})
        shape = schema if mode == "validation" else {"anyOf": [schema, {"type": "null"}]}
        return {"allOf": [general, {"properties": {key: shape}}]}

    for node in nodes:
        if not (node.contract.request or node.contract.response):
            continue
        operation = deepcopy(paths[_INVOKE]["post"])
        operation["operationId"] = f"invoke_agent_{node.name}"
        operation["summary"] = node.description or f"Run {node.name}."
        operation["parameters"] = [parameter for parameter in operation["parameters"] if parameter["in"] != "path"]
        if request := node.contract.request:
            body = operation["requestBody"]["content"]["application/json"]
            body["schema"] = narrowed(body["schema"], "input", request, "validation", node.name)
        if response := node.contract.response:
            body = operation["responses"]["200"]["content"]["application/json"]
            body["schema"] = narrowed(body["schema"], "output", response, "serialization", node.name)
        paths[_INVOKE.format(name=node.name)] = {"post": operation}
    return {**document, "paths": paths, "components": {**document["components"], "schemas": components}}


def with_security(document: Schema) -> Schema:
    """The document of a server that needs a credential, in either of two headers."""
    schemes = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "apiKey": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
    }
    security: list[Schema] = [{name: []} for name in schemes]
    return {**document, "security": security, "components": {**document["components"], "securitySchemes": schemes}}


def _schemas(operations: tuple[RestOperation, ...]) -> tuple[dict[Any, Schema], Schema]:
    """The schema of each body and reply, by its type, and the definitions that they refer to."""
    modes: dict[Any, JsonSchemaMode] = {Problem: "serialization"}
    for operation in operations:
        modes.update({reply: "serialization" for reply in operation.replies.values() if reply not in (None, JsonLines)})
        if body := operation.models.get("body"):
            modes[body] = "validation"
    events: Any = Annotated[Event | InterruptsOpen | StreamCut, Discriminator("type")]
    adapters: list[tuple[Any, JsonSchemaMode, TypeAdapter[Any]]] = [
        (kind, mode, TypeAdapter(events if kind is EventStream else kind)) for kind, mode in modes.items()
    ]
    found, shared = TypeAdapter.json_schemas(adapters, ref_template=_REF, schema_generator=PublicSchema)
    schemas = {kind: schema for (kind, _), schema in found.items()}
    return schemas, {**shared["$defs"], "Event": schemas[EventStream]}


def _describe_operation(operation: RestOperation, schemas: dict[Any, Schema]) -> Schema:
    summary, _, details = (inspect.getdoc(operation.handler) or "").partition("\n\n")
    errors = {**_ERRORS, 409: operation.conflict} if operation.conflict else _ERRORS
    errors = errors | _MODEL_ERRORS if operation.asks_model else errors
    responses = {status: _describe_reply(status, kind, schemas) for status, kind in operation.replies.items()}
    if issubclass(operation.models.get("query", BaseModel), CsvOption):
        responses[200]["content"]["text/csv"] = {"schema": {"type": "string"}}
    for status, meaning in errors.items():
        responses[status] = {"description": meaning, "content": {PROBLEM: {"schema": schemas[Problem]}}}
    described: Schema = {
        "operationId": operation.handler.__name__,
        "tags": [operation.path.split("/")[1]],
        "summary": summary,
        "description": details or summary,
        "parameters": list(_parameters(operation)),
        "responses": {str(status): responses[status] for status in sorted(responses)},
    }
    if body := operation.models.get("body"):
        required = any(field.is_required() for field in body.model_fields.values())
        described["requestBody"] = {"required": required, "content": {"application/json": {"schema": schemas[body]}}}
    if operation.is_open:
        described |= {"security": [], "requestBody": {"content": {"*/*": {"schema": {}}}}}
    return described


def _describe_reply(status: int, kind: Any, schemas: dict[Any, Schema]) -> Schema:
    if kind is None:
        return {"description": _SUCCESSES[status]}
    if kind is JsonLines:
        return {
            "description": "One JSON object a line.",
            "content": {JsonLines.media_type: {"schema": {"type": "string"}}},
        }
    if kind is EventStream:
        return {"description": "Server-sent events.", "content": {"text/event-stream": {"schema": _FRAME}}}
    return {"description": _SUCCESSES[status], "content": {"application/json": {"schema": schemas[kind]}}}


def _parameters(operation: RestOperation) -> Iterator[Schema]:
    for name in re.findall(r"{(\w+)}", operation.path):
        yield {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
    for part, place in (("query", "query"), ("headers", "header")):
        if model := operation.models.get(part):
            described = model.model_json_schema(schema_generator=PublicSchema)
            for name, schema in described["properties"].items():
                yield {
                    "name": name,
                    "in": place,
                    "required": name in described.get("required", ()),
                    **_parameter_schema(schema),
                }


def _parameter_schema(schema: Schema) -> Schema:
    """Drops the null alternative, since an optional parameter is omitted and never null."""
    description = {"description": schema.pop("description")} if "description" in schema else {}
    return {**description, "schema": schema.get("anyOf", [schema])[0]}


class PublicSchema(GenerateJsonSchema):
    """Generates the schemas of what `public` returns."""

    def dataclass_schema(self, schema: core_schema.DataclassSchema) -> JsonSchemaValue:
        described = super().dataclass_schema(schema)
        names = public_fields(schema["cls"])
        properties = {name: described["properties"][name] for name in names}
        return {**described, "properties": properties, "required": names}

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        choices = {tag: choice for tag, choice in schema["choices"].items() if tag != "opaque"}
        return super().tagged_union_schema({**schema, "choices": choices})

    def bytes_schema(self, schema: core_schema.BytesSchema) -> JsonSchemaValue:
        return {"type": "string", "contentEncoding": "base64"}

    def field_title_should_be_set(self, schema: object) -> bool:
        return False
