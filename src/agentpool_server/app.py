"""Builds the ASGI app from the chosen protocols."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from agentpool.errors import AgentPoolError, TooManyRequests, Unavailable
from agentpool.pool import AgentPool
from agentpool_server.protocols import chosen, package_of
from agentpool_server.security.authentication import Authenticator
from agentpool_server.security.guard import AccessGuard, LocalAdminPolicy
from agentpool_server.shared.monitoring import metrics_route, trace_middleware
from agentpool_server.shared.web import UNEXPECTED, ClientLeft, ProtocolRoutes, TrailingSlashMiddleware, status_of


def create_app(
    pool: AgentPool, *, protocols: Iterable[str] | None = None, allow_anonymous: bool = False, local_admin: bool = False
) -> Starlette:
    """An app for any ASGI server. Its lifespan starts and stops the pool.

    Args:
        protocols: Their names, as for `--protocol`. Default: all.
        allow_anonymous: Without `server.auth`, also answer callers on other machines.
        local_admin: Without `server.auth`, make callers on loopback admins. A proxy's callers may be among them.
    """
    fronts = create_protocol_routes(pool, protocols)

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncGenerator[None]:
        async with serving(pool, fronts):
            yield

    app = assemble(pool, fronts, allow_anonymous=allow_anonymous, local_admins=LocalAdminPolicy(everyone=local_admin))
    app.router.lifespan_context = lifespan
    return app


def create_protocol_routes(pool: AgentPool, protocols: Iterable[str] | None) -> list[ProtocolRoutes]:
    return [package_of(protocol).create_routes(pool.service) for protocol in chosen(protocols)]


@asynccontextmanager
async def serving(pool: AgentPool, fronts: Sequence[ProtocolRoutes]) -> AsyncGenerator[None]:
    """Run the pool as a network daemon's, with whatever its fronts need."""
    async with pool, AsyncExitStack() as stack:
        for front in fronts:
            await stack.enter_async_context(front.lifespan())
        await pool.service.runs.adopt_orphans()
        await stack.enter_async_context(pool.service.outbox.running())
        await stack.enter_async_context(pool.service.triggers.running())
        yield


def assemble(
    pool: AgentPool,
    fronts: Sequence[ProtocolRoutes],
    *,
    allow_anonymous: bool,
    local_admins: LocalAdminPolicy | None = None,
) -> Starlette:
    """The app without a lifespan: it works inside `serving`."""
    refuse = partial(_refusal, fronts)

    async def on_error(request: Request, error: Exception) -> Response:
        return refuse(request.scope, error)

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def readiness(request: Request) -> Response:
        try:
            await pool.service.runs.check_ready()
        except Unavailable as error:
            return JSONResponse({"status": "unavailable", "detail": str(error)}, 503)
        return JSONResponse({"status": "ready"})

    open_routes = [Route("/health", health), Route("/readiness", readiness)]
    open_routes = [*open_routes, *(route for front in fronts for route in front.open_routes)]
    guard = Middleware(
        AccessGuard,
        config=pool.manifest.server,
        identity=Authenticator(lambda: pool.manifest),
        open_routes=open_routes,
        local_caller=pool.get_context().local_caller,
        local_admins=local_admins or LocalAdminPolicy(),
        allow_anonymous=allow_anonymous,
        refuse=refuse,
    )
    # The open ones first, so that what the guard lets through for them reaches no other.
    routes = [*open_routes, *(route for front in fronts for route in front.routes), metrics_route(pool)]
    app = Starlette(
        routes=routes,
        middleware=[Middleware(TrailingSlashMiddleware, routes), guard, *trace_middleware(pool)],
        exception_handlers=dict.fromkeys(
            (AgentPoolError, HTTPException, ClientLeft, ClientDisconnect, Exception), on_error
        ),
    )
    app.router.redirect_slashes = False
    return app


class StartupApp:
    """A daemon's app. It answers for its first front at once, and holds other requests until the rest have loaded."""

    def __init__(
        self, pool: AgentPool, first: ProtocolRoutes, *, allow_anonymous: bool, local_admins: LocalAdminPolicy
    ) -> None:
        self._assemble = partial(assemble, pool, allow_anonymous=allow_anonymous, local_admins=local_admins)
        self._first = first
        self._app: ASGIApp = self._assemble([first])
        self._settled = asyncio.Event()

    def complete(self, others: Sequence[ProtocolRoutes]) -> None:
        if others:
            self._app = self._assemble([self._first, *others])
        self._settled.set()

    def give_up(self) -> None:
        """Turn away what is held, and all that follows, unless the app is complete."""
        if not self._settled.is_set():
            self._app = _problem(503, "The server stopped before it had started.")
            self._settled.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (self._settled.is_set() or _is_under(scope, ("/health", *self._first.prefixes))):
            await self._settled.wait()
        await self._app(scope, receive, send)


def _refusal(fronts: Sequence[ProtocolRoutes], scope: Scope, error: Exception) -> Response:
    headers: Mapping[str, str] = {}
    match error:
        case ClientLeft() | ClientDisconnect():
            return Response(status_code=499)
        case TooManyRequests():
            status, message, headers = status_of(error), str(error), {"retry-after": str(error.retry_after)}
        case AgentPoolError():
            status, message = status_of(error), str(error)
        case HTTPException():
            status, message, headers = error.status_code, error.detail, error.headers or {}
            if status in (404, 405):
                message = f"{message}: {scope.get('method', 'GET')} {scope['path']}"
        case _:  # Starlette raises it on, for the ASGI server to log
            status, message = 500, UNEXPECTED
    response = _worded(fronts, scope, status, message)
    response.headers.update(headers)
    return response


def _worded(fronts: Sequence[ProtocolRoutes], scope: Scope, status: int, message: str) -> Response:
    error = next((front.error for front in fronts if _is_under(scope, front.prefixes)), _problem)
    return error(status, message)


def _problem(status: int, message: str) -> Response:
    return JSONResponse({"status": status, "detail": message}, status, media_type="application/problem+json")


def _is_under(scope: Scope, prefixes: Iterable[str]) -> bool:
    path = scope["path"].removeprefix(scope.get("root_path", "")) + "/"
    return any(path.startswith(f"{prefix}/") for prefix in prefixes)
