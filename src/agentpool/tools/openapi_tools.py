"""Turns the operations of an OpenAPI document into tools. FastMCP builds their schemas and requests."""

from __future__ import annotations

import logging
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, cast
from urllib.parse import unquote

import httpx2
from fastmcp.exceptions import ValidationError as BadArguments
from fastmcp.utilities.openapi import HTTPRoute, parse_openapi_to_http_routes
from fastmcp.utilities.openapi.director import RequestDirector
from jsonschema_path import SchemaPath
from pydantic import ValidationError
from pydantic_ai import ModelRetry, RunContext, Tool
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from agentpool.manifest.tools import KeyAuthConfig, OpenApiConfig
from agentpool.tools.functions import ANY_ARGUMENTS, ToolOrigin, ToolSetupError, assign_names
from agentpool.tools.openapi_client import ApiClient
from agentpool.tools.openapi_document import ApiOperation, all_operations, base_urls, choose_operations, read_document
from agentpool.tools.policy import ConfirmMode, ToolRule, label
from agentpool.tools.schema_checks import invalid_arguments, schema_violations

_SAFE_METHODS = ("get", "head", "options")
_MAX_DESCRIPTION_LENGTH = 1024


def openapi_tools(config: OpenApiConfig, folder: Path, *, confirm: ConfirmMode) -> list[Tool[Any]]:
    """A tool for each selected operation. Raises `ToolSetupError` if the document cannot be read or converted."""
    document = read_document(config, folder)
    operations, everything = choose_operations(document, config), all_operations(document)
    routes = _parse_routes(document, operations)
    prefix = f"{config.namespace}_" if config.namespace else ""
    names = assign_names([ToolOrigin(operation.label, None, prefix + operation.id) for operation in operations], ())
    client, director = ApiClient(config), RequestDirector(SchemaPath.from_dict(document), allow_path_slashes=True)
    writing = {op.label for op in operations if op.method not in _SAFE_METHODS and not op.matches(config.read_only)}
    left_out = {operation.label for operation in everything} - routes.keys()
    tools: list[Tool[Any]] = []
    for name, operation, url in zip(names, operations, base_urls(document, operations, config), strict=True):
        route, writes = routes[operation.label], operation.label in writing
        schema = _arguments_schema(route, config)
        forbidden = left_out if writes else left_out | writing
        endpoint = _Endpoint(client, director, route, schema, url, writes, everything, forbidden)
        description = "\n\n".join(dict.fromkeys(filter(None, [route.summary, route.description]))) or operation.label
        tool = Tool[Any].from_schema(
            endpoint.call, name, description[:_MAX_DESCRIPTION_LENGTH], schema, args_validator=endpoint.validate
        )
        tool.function_schema.validator = ANY_ARGUMENTS
        tool.metadata = {"kind": "fetch", "idempotent": not writes}
        role = config.approver_role if writes or config.approval else None
        rule = ToolRule.configured(config.approval, asks=writes and config.requires_confirmation, approver_role=role)
        rule = replace(rule, category="write" if writes else "read_only", permission_level=config.permission_level)
        tools.append(label(tool, rule.under(confirm)))
    return tools


@dataclass(frozen=True, slots=True, eq=False)
class _Endpoint:
    """Builds and sends the requests of one operation."""

    client: ApiClient
    director: RequestDirector
    route: HTTPRoute
    schema: dict[str, Any]
    base_url: str
    writes: bool
    all_operations: Sequence[ApiOperation]
    """All of the document's operations, whether selected or not."""
    forbidden: Collection[str]
    """The labels of the operations that were left out, and of those that write if this one does not."""

    def validate(self, _: RunContext[Any], /, **arguments: Any) -> None:
        """Runs before any approval, so that no one is asked about a call that cannot be made."""
        self._build_request(arguments)

    async def call(self, /, **arguments: Any) -> str:
        return await self.client.send(self._build_request(arguments), has_effects=self.writes)

    def _build_request(self, arguments: dict[str, Any]) -> httpx2.Request:
        outside_body = {name for name, parameter in self.route.parameter_map.items() if parameter["location"] != "body"}
        arguments = {name: value for name, value in arguments.items() if value is not None or name not in outside_body}
        if violations := schema_violations(arguments, self.schema):
            raise invalid_arguments(violations)
        for name, parameter in self.route.parameter_map.items():
            value = arguments.get(name)
            empty = value in ([], {}) or (isinstance(value, str) and not _fully_decoded(value).strip("/"))
            if parameter["location"] == "path" and empty:  # the URL would address the whole collection
                raise ModelRetry(f"{name} must not be empty.")
        try:
            request = self.director.build(self.route, arguments, self.base_url)
        except (ValueError, TypeError, BadArguments, httpx2.InvalidURL) as error:
            raise ModelRetry(f"The arguments are not valid: {str(error).partition('. If ')[0]}") from error
        for name, value in request.headers.items():
            if not (value.isascii() and value.isprintable() and value == value.strip()):
                raise ModelRetry(f"{name} must be one line of ASCII, with no space at either end.")
        self._check_route(request)
        return request

    def _check_route(self, request: httpx2.Request) -> None:
        """Keep path values from reaching an excluded or gated operation.

        Many servers decode `%2F` before they route, and all prefer `/orders/export` to `/orders/{id}`.
        """
        sent = request.url.raw_path.decode().partition("?")[0]
        path = _fully_decoded(sent)
        has_slashes = path.count("/") != sent.count("/")
        path = path.removeprefix(httpx2.URL(self.base_url).path.rstrip("/"))
        for other in self.all_operations:
            if other.method.upper() != self.route.method or other.path == self.route.path:
                continue
            is_preferred = other.path.count("{") < self.route.path.count("{")
            if (has_slashes or (is_preferred and other.label in self.forbidden)) and other.matches_path(path):
                raise ModelRetry(f"With these values, the path would be that of another operation, {other.label}.")


def _fully_decoded(path: str) -> str:
    while (decoded := unquote(path)) != path:
        path = decoded
    return path.replace("\\", "/")


def _arguments_schema(route: HTTPRoute, config: OpenApiConfig) -> dict[str, Any]:
    """The schema of the route's arguments, without those that the manifest fills in."""
    filled = {("header", name.lower()) for name in (*config.headers, "authorization", "host", "content-length")}
    if isinstance(config.auth, KeyAuthConfig):
        filled.add((config.auth.location, config.auth.name.lower()))
    hidden = {name for name, p in route.parameter_map.items() if (p["location"], p["openapi_name"].lower()) in filled}
    schema = route.flat_param_schema
    resolver = Registry[Any]().resolver_with_root(DRAFT202012.create_resource(schema))
    for reference in _references(schema):
        try:
            resolver.lookup(reference)
        except Unresolvable:
            name = f"{route.method} {route.path}"
            raise ToolSetupError(f"{name} refers to '{reference.rpartition('/')[2]}', which is missing") from None
    return {
        "additionalProperties": False,
        **schema,
        "properties": {name: value for name, value in schema.get("properties", {}).items() if name not in hidden},
        "required": [name for name in schema.get("required", ()) if name not in hidden],
    }


def _references(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in cast("dict[str, object]", value).items():
            yield from [inner] if key == "$ref" and isinstance(inner, str) else _references(inner)
    elif isinstance(value, list):
        for inner in cast("list[object]", value):
            yield from _references(inner)


def _parse_routes(document: dict[str, Any], operations: Sequence[ApiOperation]) -> dict[str, HTTPRoute]:
    """Converts only the requests of the chosen operations, so that a flaw elsewhere does no harm."""
    paths: dict[str, dict[str, Any]] = {}
    for operation in operations:
        item = document["paths"][operation.path]
        shared = {key: item[key] for key in ("parameters", "servers") if key in item}
        paths.setdefault(operation.path, shared)[operation.method] = {**operation.fields, "responses": {}}
    with _fastmcp_errors() as errors:
        try:
            routes = parse_openapi_to_http_routes({**document, "paths": paths})
        except ValueError as error:
            reason = " ".join(str(error).split())
            if isinstance(cause := error.__cause__, ValidationError):
                first = cause.errors()[0]
                reason = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
            raise ToolSetupError(f"the OpenAPI document is not valid: {reason}") from error
        if errors:
            reason = " ".join(errors[0].getMessage().split())
            raise ToolSetupError(f"the OpenAPI document cannot be converted: {reason}; mend or `exclude` that")
    return {f"{route.method} {route.path}": route for route in routes}


@contextmanager
def _fastmcp_errors() -> Generator[list[logging.LogRecord]]:
    """Collect FastMCP's errors. It skips what it cannot convert, which would leave a tool short of arguments."""
    logger, handler = logging.getLogger("fastmcp.utilities.openapi"), BufferingHandler(capacity=2**31)
    handler.setLevel(logging.ERROR)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield handler.buffer
    finally:
        logger.propagate = True
        logger.removeHandler(handler)
