"""The routes that agents' folders bring in their `api.py`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, cast

from starlette.requests import HTTPConnection
from starlette.routing import BaseRoute, Match, Mount, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from agentpool.manifest import Manifest
from agentpool.nodes.homes import import_from_agent_folder, mistake_in
from agentpool.nodes.host import route_caller
from agentpool.pool import AgentPool
from agentpool_server.rest_api.operations import PREFIX
from agentpool_server.rest_api.table import OPERATIONS
from agentpool_server.slashes import TrailingSlashMiddleware
from agentpool_server.web import caller_of

_BUILT_IN = {op.path.removeprefix("/agents/{name}") for op in OPERATIONS if op.path.startswith("/agents/{name}/")}


def own_routes(pool: AgentPool) -> Iterator[Mount]:
    """A mount under each such agent's path. Raises `ManifestError`."""
    for name in pool.manifest.homes:
        if import_from_agent_folder(pool.manifest, name, "api"):
            yield _Beside(f"{PREFIX}/agents/{name}", _knowing(pool, name))


def _app_of(manifest: Manifest, name: str) -> ASGIApp:
    routes: Any = []
    if name in manifest.homes and (module := import_from_agent_folder(manifest, name, "api")):
        routes = getattr(module, "routes", None) or getattr(getattr(module, "router", None), "routes", None)
        if not isinstance(routes, list | tuple) or not all(isinstance(r, BaseRoute) for r in cast("list[Any]", routes)):
            raise mistake_in(module, "this defines no routes; set `routes` to a list of Starlette routes")
        routes = cast("list[BaseRoute]", routes)
        if taken := _BUILT_IN.intersection(getattr(route, "path", "").rstrip("/") for route in routes):
            raise mistake_in(module, f"every agent already has the route {min(taken)}; choose another path")
    return TrailingSlashMiddleware(Router(routes, redirect_slashes=False), routes)


class _Beside(Mount):
    """Leaves the built-in paths to the API, which can then tell a wrong method from a wrong path."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, child = super().matches(scope)
        built_in = match is Match.FULL and scope["path"].removeprefix(child["root_path"]).rstrip("/") in _BUILT_IN
        return (Match.NONE, {}) if built_in else (match, child)


def _knowing(pool: AgentPool, name: str) -> ASGIApp:
    manifest = pool.manifest
    app = _app_of(manifest, name)

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        nonlocal manifest, app
        if manifest is not pool.manifest:  # a reload may have imported the file anew
            manifest, app = pool.manifest, _app_of(pool.manifest, name)
        caller = caller_of(HTTPConnection(scope))
        state = {**scope.get("state", {}), "pool": pool, "agent": pool.nodes_for(caller)[name], "caller": caller}
        token = route_caller.set(caller)
        try:
            await app({**scope, "state": state}, receive, send)
        finally:
            route_caller.reset(token)

    return answer
