"""The REST API under `/api/v1`, with the routes that agents define in their folders' `api.py`."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import Any, cast

from starlette.requests import HTTPConnection, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Match, Mount, Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from agentpool.errors import ManifestError, ManifestProblem
from agentpool.service import PoolService
from agentpool_server.rest_api.openapi import document_of, with_contracts, with_security
from agentpool_server.rest_api.operations import PREFIX, problem, routes_of
from agentpool_server.rest_api.table import OPERATIONS
from agentpool_server.shared.addresses import ClientAddress, curl_command, example_node
from agentpool_server.shared.web import ProtocolRoutes, TrailingSlashMiddleware, caller_of

_BUILT_IN = {op.path.removeprefix("/agents/{name}") for op in OPERATIONS if op.path.startswith("/agents/{name}/")}
"""The paths that every agent has, below its own."""


def create_routes(service: PoolService) -> ProtocolRoutes:
    async def openapi(request: Request) -> Response:
        servers = [{"url": request.scope.get("root_path") or "/"}]
        document = with_contracts(document_of(OPERATIONS), service.nodes_for(caller_of(request)).values())
        if service.manifest.server.auth:
            document = with_security(document)
        return JSONResponse({**document, "servers": servers})

    def addresses(url: str) -> list[ClientAddress]:
        invoke = f"{url}{PREFIX}/agents/{example_node(service)}/invoke"
        return [ClientAddress("REST", url + PREFIX, curl_command(invoke, {"input": "Hello"}))]

    guarded, open_routes = (
        routes_of((op for op in OPERATIONS if op.is_open is flag), service) for flag in (False, True)
    )
    routes = [*guarded, Route(f"{PREFIX}/openapi.json", openapi), *_agent_folder_routes(service)]
    return ProtocolRoutes(
        prefixes=(PREFIX,),
        routes=routes,
        open_routes=open_routes,
        error=problem,
        coded_error=problem,
        addresses=addresses,
    )


def _agent_folder_routes(service: PoolService) -> Iterator[Mount]:
    """A mount for each agent whose folder has an `api.py`. Raises `ManifestError`."""
    for name in service.manifest.discovered_agents:
        if service.agent_module(name, "api"):
            yield _AgentMount(f"{PREFIX}/agents/{name}", _agent_app(service, name))


def _load_agent_app(service: PoolService, name: str) -> ASGIApp:
    routes: Any = []
    if name in service.manifest.discovered_agents and (module := service.agent_module(name, "api")):
        routes = getattr(module, "routes", None) or getattr(getattr(module, "router", None), "routes", None)
        if not isinstance(routes, list | tuple) or not all(isinstance(r, BaseRoute) for r in cast("list[Any]", routes)):
            raise _module_error(module, "this defines no routes; set `routes` to a list of Starlette routes")
        routes = cast("list[BaseRoute]", routes)
        if taken := _BUILT_IN.intersection(getattr(route, "path", "").rstrip("/") for route in routes):
            raise _module_error(module, f"every agent already has the route {min(taken)}; choose another path")
    return TrailingSlashMiddleware(Router(routes, redirect_slashes=False), routes)


class _AgentMount(Mount):
    """Does not match the built-in paths, so that a wrong method there is a 405 and not a 404."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, child = super().matches(scope)
        built_in = match is Match.FULL and scope["path"].removeprefix(child["root_path"]).rstrip("/") in _BUILT_IN
        return (Match.NONE, {}) if built_in else (match, child)


def _agent_app(service: PoolService, name: str) -> ASGIApp:
    """Serves an agent's own routes, with the pool, the agent and the caller in `request.state`."""
    manifest = service.manifest
    app = _load_agent_app(service, name)

    async def handle(scope: Scope, receive: Receive, send: Send) -> None:
        nonlocal manifest, app
        if manifest is not service.manifest:  # a reload may have imported the file anew
            manifest, app = service.manifest, _load_agent_app(service, name)
        caller = caller_of(HTTPConnection(scope))
        pool, agent = scope["app"].state.pool, service.nodes_for(caller)[name]
        state = {**scope.get("state", {}), "pool": pool, "agent": agent, "caller": caller}
        with service.acting_as(caller):
            await app({**scope, "state": state}, receive, send)

    return handle


def _module_error(module: ModuleType, message: str) -> ManifestError:
    return ManifestError([ManifestProblem(str(module.__file__), 1, 1, message)])
