"""From operations to tools. FastMCP makes the schemas of their arguments, and their requests."""

from __future__ import annotations

import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, cast
from urllib.parse import unquote

import httpx2
from fastmcp.exceptions import ValidationError as BadArguments
from fastmcp.utilities.openapi import HTTPRoute, parse_openapi_to_http_routes
from fastmcp.utilities.openapi.director import RequestDirector
from jsonschema import exceptions
from jsonschema_path import SchemaPath
from pydantic import ValidationError
from pydantic_ai import ModelRetry, RunContext, Tool
from pydantic_core import SchemaValidator, core_schema
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from agentpool.manifest.openapi import KeyAuthConfig, OpenApiConfig
from agentpool.tools.functions import Confirm, ToolSetupError, needs_approval
from agentpool.tools.names import ToolOrigin, assign_names
from agentpool.tools.openapi.api import ApiClient
from agentpool.tools.openapi.document import ApiOperation, all_operations, base_urls, choose_operations, read_document
from agentpool.tools.openapi.validation import validator_for

_SAFE_METHODS = ("get", "head", "options")
_AN_OBJECT = SchemaValidator(core_schema.dict_schema(core_schema.str_schema()))
_MOST_MISTAKES = 10
_LONGEST_DESCRIPTION = 1024


def convert(config: OpenApiConfig, folder: Path, confirm: Confirm) -> list[Tool[Any]]:
    document = read_document(config, folder)
    operations = choose_operations(document, config)
    routes = _routes(document, operations)
    prefix = f"{config.namespace}_" if config.namespace else ""
    names = assign_names([ToolOrigin(each.label, None, prefix + each.id) for each in operations], ())
    api, director = ApiClient(config), RequestDirector(SchemaPath.from_dict(document), allow_path_slashes=True)
    every = all_operations(document)
    tools: list[Tool[Any]] = []
    for name, operation, url in zip(names, operations, base_urls(document, operations, config), strict=True):
        route = routes[operation.label]
        changes = operation.method not in _SAFE_METHODS and not operation.matches(config.read_only)
        schema = _schema(route, config)
        endpoint = _Endpoint(api, director, route, schema, url, changes, operation, every)
        about = "\n\n".join(dict.fromkeys(filter(None, [route.summary, route.description]))) or operation.label
        tool = Tool[Any].from_schema(
            endpoint.call, name, about[:_LONGEST_DESCRIPTION], schema, args_validator=endpoint.check
        )
        tool.function_schema.validator = _AN_OBJECT
        tool.requires_approval = needs_approval(confirm, marked=changes and config.requires_confirmation)
        tool.metadata = {"kind": "fetch", "category": "write" if changes else "read_only", "idempotent": not changes}
        if changes and config.approver_role:  # whatever `confirm` says
            tool.requires_approval = True
            tool.metadata["approver_role"] = config.approver_role
        tools.append(tool)
    return tools


class _Endpoint:
    def __init__(
        self,
        api: ApiClient,
        director: RequestDirector,
        route: HTTPRoute,
        schema: dict[str, Any],
        url: str,
        changes: bool,
        operation: ApiOperation,
        every: Sequence[ApiOperation],
    ) -> None:
        self._api = api
        self._director = director
        self._route = route
        self._validator = validator_for(schema)
        self._url = url
        self._changes = changes
        self._operation = operation
        self._every = every

    def check(self, _: RunContext[Any], /, **arguments: Any) -> None:
        """Runs before any approval, so that no one is asked about a call that cannot be made."""
        self._request(arguments)

    async def call(self, /, **arguments: Any) -> str:
        return await self._api.send(self._request(arguments), changes=self._changes)

    def _request(self, arguments: dict[str, Any]) -> httpx2.Request:
        unset = {name for name, place in self._route.parameter_map.items() if place["location"] != "body"}
        arguments = {name: value for name, value in arguments.items() if value is not None or name not in unset}
        if mistakes := [_describe(error) for error in self._validator.iter_errors(arguments)]:
            raise ModelRetry("\n".join(["The arguments are not valid:", *mistakes[:_MOST_MISTAKES]]))
        for name, place in self._route.parameter_map.items():
            value = arguments.get(name)
            empty = value in ([], {}) or (isinstance(value, str) and not _decoded(value).strip("/"))
            if place["location"] == "path" and empty:  # it would name the collection
                raise ModelRetry(f"{name} must not be empty.")
        try:
            request = self._director.build(self._route, arguments, self._url)
        except (ValueError, TypeError, BadArguments, httpx2.InvalidURL) as error:
            raise ModelRetry(f"The arguments are not valid: {str(error).partition('. If ')[0]}") from error
        for name, value in request.headers.items():
            if not (value.isascii() and value.isprintable() and value == value.strip()):
                raise ModelRetry(f"{name} must be one line of ASCII, with no space at either end.")
        self._check_route(request)
        return request

    def _check_route(self, request: httpx2.Request) -> None:
        """Many servers decode `%2F` before they route, so a slash could reach an excluded or gated operation."""
        sent = request.url.raw_path.decode().partition("?")[0]
        path = _decoded(sent)
        if path.count("/") == sent.count("/"):
            return
        path = path.removeprefix(httpx2.URL(self._url).path.rstrip("/"))
        for other in self._every:
            if other.method == self._operation.method and other.path != self._operation.path and other.serves(path):
                raise ModelRetry(f"With these slashes, the path would be that of another operation, {other.label}.")


def _decoded(path: str) -> str:
    while (plainer := unquote(path)) != path:
        path = plainer
    return path.replace("\\", "/")


def _describe(error: Any) -> str:
    error = cast(Any, exceptions).best_match([error])
    where = ".".join(map(str, error.absolute_path))
    return f"- {where}: {error.message[:300]}" if where else f"- {error.message[:300]}"


def _schema(route: HTTPRoute, config: OpenApiConfig) -> dict[str, Any]:
    """The route's arguments, without those that the manifest fills in."""
    filled = {("header", name.lower()) for name in (*config.headers, "authorization", "host", "content-length")}
    if isinstance(config.auth, KeyAuthConfig):
        filled.add((config.auth.location, config.auth.name.lower()))
    places = route.parameter_map.items()
    hidden = {name for name, place in places if (place["location"], place["openapi_name"].lower()) in filled}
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
        "properties": {name: shape for name, shape in schema.get("properties", {}).items() if name not in hidden},
        "required": [name for name in schema.get("required", ()) if name not in hidden],
    }


def _references(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in cast("dict[str, object]", value).items():
            yield from [inner] if key == "$ref" and isinstance(inner, str) else _references(inner)
    elif isinstance(value, list):
        for inner in cast("list[object]", value):
            yield from _references(inner)


def _routes(document: dict[str, Any], operations: Sequence[ApiOperation]) -> dict[str, HTTPRoute]:
    """Converts only the requests of the chosen operations, so that a flaw elsewhere does no harm."""
    paths: dict[str, dict[str, Any]] = {}
    for operation in operations:
        item = document["paths"][operation.path]
        shared = {key: item[key] for key in ("parameters", "servers") if key in item}
        paths.setdefault(operation.path, shared)[operation.method] = {**operation.fields, "responses": {}}
    with _complaints() as complaints:
        try:
            routes = parse_openapi_to_http_routes({**document, "paths": paths})
        except ValueError as error:
            reason = " ".join(str(error).split())
            if isinstance(cause := error.__cause__, ValidationError):
                first = cause.errors()[0]
                reason = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
            raise ToolSetupError(f"the OpenAPI document is not valid: {reason}") from error
        if complaints:
            reason = " ".join(complaints[0].getMessage().split())
            raise ToolSetupError(f"the OpenAPI document cannot be converted: {reason}; mend or `exclude` that")
    return {f"{route.method} {route.path}": route for route in routes}


@contextmanager
def _complaints() -> Generator[list[logging.LogRecord]]:
    """FastMCP logs what it cannot convert and goes on, which would leave a tool without some of its arguments."""
    logger, handler = logging.getLogger("fastmcp.utilities.openapi"), BufferingHandler(capacity=2**31)
    handler.setLevel(logging.ERROR)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield handler.buffer
    finally:
        logger.propagate = True
        logger.removeHandler(handler)
