"""From operations to tools. FastMCP makes the schemas of their arguments, and their requests.

Reading an OpenAPI document, and choosing among its operations.
"""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, cast
from urllib.parse import unquote

import httpx2
import yaml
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

from agentpool.manifest.document import read_written
from agentpool.manifest.tools import KeyAuthConfig, OpenApiConfig, is_url
from agentpool.manifest.values import nearest
from agentpool.network import connection_problem
from agentpool.tools.functions import Confirm, ToolOrigin, ToolSetupError, assign_names, needs_approval
from agentpool.tools.openapi.client import ApiClient, SignInFailed, auth_for
from agentpool.tools.openapi.validation import validator_for

_METHODS = ("get", "head", "options", "post", "put", "patch", "delete")
_BOOL, _TIMESTAMP = "tag:yaml.org,2002:bool", "tag:yaml.org,2002:timestamp"


class _Loader(yaml.SafeLoader):
    """OpenAPI is YAML 1.2, in which `NO`, `on` and `2026-01-01` are text."""


def _bool_or_text(_: yaml.SafeLoader, node: yaml.Node) -> bool | str:
    text = str(node.value)
    return {"true": True, "false": False}.get(text.lower(), text)


_Loader.add_constructor(_BOOL, _bool_or_text)
_Loader.add_constructor(_TIMESTAMP, _bool_or_text)


@dataclass(frozen=True, slots=True)
class ApiOperation:
    method: str
    path: str
    fields: dict[str, Any]

    @property
    def label(self) -> str:
        return f"{self.method.upper()} {self.path}"

    @property
    def id(self) -> str:
        return str(self.fields.get("operationId") or "_".join([self.method, *re.findall(r"\w+", self.path)]))

    def serves(self, path: str) -> bool:
        """Whether a server that decodes a path before routing it could take it for this operation's."""
        ours, theirs = ([segment for segment in each.split("/") if segment] for each in (self.path, path))
        return len(ours) == len(theirs) and all(
            fnmatchcase(given.lower(), re.sub(r"\{[^}]*\}", "*", own).lower())
            for own, given in zip(ours, theirs, strict=True)
        )

    def matches(self, patterns: Sequence[str]) -> bool:
        names = [self.id, self.label, *(f"tag:{tag}" for tag in self.fields.get("tags") or ())]
        return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def read_document(config: OpenApiConfig, folder: Path) -> dict[str, Any]:
    try:
        text = _download(config) if is_url(config.spec) else read_written(folder / config.spec)
        document = json.loads(text if text.lstrip().startswith("{") else json.dumps(yaml.load(text, _Loader)))
    except (OSError, ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        raise ToolSetupError(f"cannot read the OpenAPI document: {' '.join(str(error).split())}") from error
    if not str(_map(document).get("openapi")).startswith("3."):
        raise ToolSetupError("`spec` must be an OpenAPI 3 document, which has `openapi: 3.x.y`; convert Swagger 2")
    return document


def _download(config: OpenApiConfig) -> str:
    try:
        # Credentials are for the API, and a document may be kept anywhere. Only `base_url` says where the API is.
        at_api = config.base_url is not None and httpx2.URL(config.spec).origin == httpx2.URL(config.base_url).origin
        headers, auth = (config.headers, auth_for(config.auth)) if at_api else (None, None)
        response = httpx2.get(config.spec, headers=headers, auth=auth, timeout=config.timeout)
    except (httpx2.HTTPError, httpx2.InvalidURL, SignInFailed) as error:
        raise OSError(connection_problem(error) or str(error) or type(error).__name__) from error
    if not response.is_success:
        problem = f"its server answered {response.status_code} {response.reason_phrase}"
        if _has_credentials(config) and not at_api:
            problem += "; the credentials are sent for it only if `base_url` is set and has the same origin"
        raise OSError(problem)
    return response.text


def _has_credentials(config: OpenApiConfig) -> bool:
    return bool(config.auth or config.headers)


def all_operations(document: dict[str, Any]) -> list[ApiOperation]:
    items = {path: _map(item) for path, item in _map(document.get("paths")).items() if path.startswith("/")}
    if referring := next((path for path, item in items.items() if "$ref" in item), None):
        raise ToolSetupError(f"the path {referring} is a $ref; bundle the document so that it is written in place")
    return [ApiOperation(m, path, _map(item[m])) for path, item in items.items() for m in _METHODS if m in item]


def choose_operations(document: dict[str, Any], config: OpenApiConfig) -> list[ApiOperation]:
    every = all_operations(document)
    for key in ("include", "exclude", "read_only"):
        for pattern in getattr(config, key) or ():
            if not any(operation.matches([pattern]) for operation in every):
                meant = nearest(pattern, (name for operation in every for name in (operation.id, operation.label)))
                advice = f"did you mean '{meant}'?" if meant else "write an id, 'GET /path' or 'tag:name'"
                raise ToolSetupError(f"'{pattern}' in `{key}` matches no operation; {advice}")
    include = ("*",) if config.include is None else config.include
    if chosen := [each for each in every if each.matches(include) and not each.matches(config.exclude)]:
        return chosen
    raise ToolSetupError("no operation of the OpenAPI document is left; check its paths, `include` and `exclude`")


def base_urls(document: dict[str, Any], operations: Sequence[ApiOperation], config: OpenApiConfig) -> list[str]:
    """Where each operation is sent. Credentials go to one origin only."""
    if config.base_url:
        return [config.base_url] * len(operations)
    urls = [_server_of(document, operation, config) for operation in operations]
    for operation, url in zip(operations, urls, strict=True):
        if _has_credentials(config) and url.origin != urls[0].origin:
            raise ToolSetupError(
                f"{operations[0].label} is at {urls[0]} and {operation.label} at {url}, and both would get the "
                "credentials; `exclude` one server's operations, or set `base_url`"
            )
    return [str(url) for url in urls]


def _server_of(document: dict[str, Any], operation: ApiOperation, config: OpenApiConfig) -> httpx2.URL:
    servers = operation.fields.get("servers") or document["paths"][operation.path].get("servers")
    server = (servers or document.get("servers") or [{"url": "/"}])[0]
    address: str = server["url"]
    for name, variable in _map(server.get("variables")).items():
        address = address.replace(f"{{{name}}}", variable["default"])
    try:
        home = httpx2.URL(config.spec) if is_url(config.spec) else None
        url = home.join(address) if home else httpx2.URL(address)
    except httpx2.InvalidURL as error:
        raise ToolSetupError(f"the document's server is not a URL ({error}); set `base_url`") from error
    if url.scheme not in ("http", "https") or not url.host:
        raise ToolSetupError("the document does not say where the API is; set `base_url`")
    if home and url.origin != home.origin:  # or whoever serves the document would decide who gets the credentials
        raise ToolSetupError(f"the document points to another server, {url}; set `base_url` to confirm it")
    return url


def _map(value: object) -> dict[str, Any]:
    return cast("dict[str, Any]", value) if isinstance(value, dict) else {}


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
