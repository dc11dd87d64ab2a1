"""Reads an OpenAPI document, selects its operations, and finds the server for each."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import httpx2
import yaml

from agentpool.manifest.document import read_text_file
from agentpool.manifest.tools import OpenApiConfig, is_url
from agentpool.manifest.values import closest_match
from agentpool.messages import as_dict
from agentpool.network import connection_problem
from agentpool.tools.functions import ToolSetupError
from agentpool.tools.openapi_client import TokenRequestFailed, auth_for

_METHODS = ("get", "head", "options", "post", "put", "patch", "delete")
_BOOL, _TIMESTAMP = "tag:yaml.org,2002:bool", "tag:yaml.org,2002:timestamp"


class _Yaml12Loader(yaml.SafeLoader):
    """OpenAPI uses YAML 1.2, in which `NO`, `on` and `2026-01-01` are text."""


def _bool_or_text(_: yaml.SafeLoader, node: yaml.Node) -> bool | str:
    text = str(node.value)
    return {"true": True, "false": False}.get(text.lower(), text)


_Yaml12Loader.add_constructor(_BOOL, _bool_or_text)
_Yaml12Loader.add_constructor(_TIMESTAMP, _bool_or_text)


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

    def matches_path(self, path: str) -> bool:
        """Whether a server could route this decoded path to this operation."""
        template, segments = ([segment for segment in each.split("/") if segment] for each in (self.path, path))
        return len(template) == len(segments) and all(
            fnmatchcase(segment.lower(), re.sub(r"\{[^}]*\}", "*", expected).lower())
            for expected, segment in zip(template, segments, strict=True)
        )

    def matches(self, patterns: Sequence[str]) -> bool:
        names = [self.id, self.label, *(f"tag:{tag}" for tag in self.fields.get("tags") or ())]
        return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def read_document(config: OpenApiConfig, folder: Path) -> dict[str, Any]:
    try:
        text = _download(config) if is_url(config.spec) else read_text_file(folder / config.spec)
        document = json.loads(text if text.lstrip().startswith("{") else json.dumps(yaml.load(text, _Yaml12Loader)))
    except (OSError, ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        raise ToolSetupError(f"cannot read the OpenAPI document: {' '.join(str(error).split())}") from error
    if not str(as_dict(document).get("openapi")).startswith("3."):
        raise ToolSetupError("`spec` must be an OpenAPI 3 document, which has `openapi: 3.x.y`; convert Swagger 2")
    return document


def _download(config: OpenApiConfig) -> str:
    try:
        # The document may be hosted anywhere, so it gets the API's credentials only at the origin of `base_url`.
        same_origin = config.base_url and httpx2.URL(config.spec).origin == httpx2.URL(config.base_url).origin
        headers, auth = (config.headers, auth_for(config.auth)) if same_origin else (None, None)
        response = httpx2.get(config.spec, headers=headers, auth=auth, timeout=config.timeout)
    except (httpx2.HTTPError, httpx2.InvalidURL, TokenRequestFailed) as error:
        raise OSError(connection_problem(error) or str(error) or type(error).__name__) from error
    if not response.is_success:
        problem = f"its server answered {response.status_code} {response.reason_phrase}"
        if _has_credentials(config) and not same_origin:
            problem += "; the credentials are sent for it only if `base_url` is set and has the same origin"
        raise OSError(problem)
    return response.text


def _has_credentials(config: OpenApiConfig) -> bool:
    return bool(config.auth or config.headers)


def all_operations(document: dict[str, Any]) -> list[ApiOperation]:
    items = {path: as_dict(item) for path, item in as_dict(document.get("paths")).items() if path.startswith("/")}
    if referring := next((path for path, item in items.items() if "$ref" in item), None):
        raise ToolSetupError(f"the path {referring} is a $ref; bundle the document so that it is written in place")
    return [ApiOperation(m, path, as_dict(item[m])) for path, item in items.items() for m in _METHODS if m in item]


def choose_operations(document: dict[str, Any], config: OpenApiConfig) -> list[ApiOperation]:
    """Apply `include` and `exclude`. Raises `ToolSetupError` if a pattern matches nothing, or nothing is left."""
    operations = all_operations(document)
    for key in ("include", "exclude", "read_only"):
        for pattern in getattr(config, key) or ():
            if not any(operation.matches([pattern]) for operation in operations):
                suggestion = closest_match(
                    pattern, (name for operation in operations for name in (operation.id, operation.label))
                )
                advice = f"did you mean '{suggestion}'?" if suggestion else "write an id, 'GET /path' or 'tag:name'"
                raise ToolSetupError(f"'{pattern}' in `{key}` matches no operation; {advice}")
    include = ("*",) if config.include is None else config.include
    if chosen := [each for each in operations if each.matches(include) and not each.matches(config.exclude)]:
        return chosen
    raise ToolSetupError("no operation of the OpenAPI document is left; check its paths, `include` and `exclude`")


def base_urls(document: dict[str, Any], operations: Sequence[ApiOperation], config: OpenApiConfig) -> list[str]:
    """The server URL for each operation. Raises `ToolSetupError` if credentials would go to two origins."""
    if config.base_url:
        return [config.base_url] * len(operations)
    urls = [_server_url(document, operation, config) for operation in operations]
    for operation, url in zip(operations, urls, strict=True):
        if _has_credentials(config) and url.origin != urls[0].origin:
            raise ToolSetupError(
                f"{operations[0].label} is at {urls[0]} and {operation.label} at {url}, and both would get the "
                "credentials; `exclude` one server's operations, or set `base_url`"
            )
    return [str(url) for url in urls]


def _server_url(document: dict[str, Any], operation: ApiOperation, config: OpenApiConfig) -> httpx2.URL:
    servers = operation.fields.get("servers") or document["paths"][operation.path].get("servers")
    server = (servers or document.get("servers") or [{"url": "/"}])[0]
    address: str = server["url"]
    for name, variable in as_dict(server.get("variables")).items():
        address = address.replace(f"{{{name}}}", variable["default"])
    try:
        spec_url = httpx2.URL(config.spec) if is_url(config.spec) else None
        url = spec_url.join(address) if spec_url else httpx2.URL(address)
    except httpx2.InvalidURL as error:
        raise ToolSetupError(f"the document's server is not a URL ({error}); set `base_url`") from error
    if url.scheme not in ("http", "https") or not url.host:
        raise ToolSetupError("the document does not say where the API is; set `base_url`")
    if spec_url and url.origin != spec_url.origin:  # the document must not redirect the credentials
        raise ToolSetupError(f"the document points to another server, {url}; set `base_url` to confirm it")
    return url
