"""Builds the ASGI app from a pool and its protocols, and adds `/files`, `/health`, `/readiness` and `/metrics`."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from agentpool.errors import AgentPoolError, BudgetExceeded, Forbidden, TooManyRequests, Unavailable
from agentpool.pool import AgentPool
from agentpool_server.protocols import import_protocol, select_protocols
from agentpool_server.security.authentication import Authenticator
from agentpool_server.security.guard import AccessGuard, LocalAdminPolicy
from agentpool_server.security.sign_in_pages import sign_in_routes
from agentpool_server.shared.files import BROWSER_CHALLENGE, FILES_PREFIX, files_route, remember_base_url
from agentpool_server.shared.jsonrpc import StandardStreams
from agentpool_server.shared.web import (
    NO_RETRY,
    UNEXPECTED_ERROR,
    ClientDisconnected,
    ProtocolRoutes,
    TrailingSlashMiddleware,
    caller_of,
    is_under,
    status_of,
)

if TYPE_CHECKING:
    from agentpool.observability.tracing import Tracing

STDIO_DRAIN_TIMEOUT = 2
"""Seconds. Short, because a client kills its child process soon after closing the child's stdin."""


def create_app(
    pool: AgentPool, *, protocols: Iterable[str] | None = None, allow_anonymous: bool = False, local_admin: bool = False
) -> Starlette:
    """Create an app for any ASGI server. Its lifespan starts and stops the pool.

    Args:
        protocols: The protocols to serve, named as for `--protocol`. Default: all.
        allow_anonymous: Without `server.auth`, also answer callers on other machines.
        local_admin: Without `server.auth`, make callers on loopback admins. That includes a local proxy's callers.
    """
    routes = create_protocol_routes(pool, protocols)

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncGenerator[None]:
        async with serving(pool, routes):
            yield

    app = assemble(pool, routes, allow_anonymous=allow_anonymous, local_admins=LocalAdminPolicy(everyone=local_admin))
    app.router.lifespan_context = lifespan
    return app


def create_protocol_routes(pool: AgentPool, protocols: Iterable[str] | None) -> list[ProtocolRoutes]:
    return [import_protocol(protocol).create_routes(pool.service) for protocol in select_protocols(protocols)]


@asynccontextmanager
async def serving(pool: AgentPool, protocols: Sequence[ProtocolRoutes], url: str | None = None) -> AsyncGenerator[None]:
    """Start the pool, the protocols' lifespans and the background services of a daemon, whose address is `url`."""
    database = pool.get_context().storage
    database.is_starting_daemon = True
    async with pool, AsyncExitStack() as stack:
        for protocol in protocols:
            await stack.enter_async_context(protocol.lifespan())
        await pool.service.runs.adopt_orphans()
        await pool.deliver_notices()
        await stack.enter_async_context(pool.service.triggers.running())
        if url:
            await pool.service.notifier.record_daemon(url)
        database.is_starting_daemon = False
        yield


async def serve_stdio(
    pool: AgentPool, serve: Callable[..., Coroutine[None, None, None]], streams: StandardStreams
) -> None:
    """Run the pool and a protocol's `serve_stdio` until the input ends or this task is cancelled."""
    async with pool:
        with suppress(asyncio.CancelledError):
            await asyncio.create_task(serve(pool.service, *streams))
        await pool.service.runs.drain(min(STDIO_DRAIN_TIMEOUT, pool.manifest.server.drain_timeout))


def assemble(
    pool: AgentPool,
    protocols: Sequence[ProtocolRoutes],
    *,
    allow_anonymous: bool,
    local_admins: LocalAdminPolicy | None = None,
) -> Starlette:
    """Build the app without a lifespan. Use it inside `serving`."""
    error_response = partial(_error_response, protocols)

    async def on_error(request: Request, error: Exception) -> Response:
        return error_response(request.scope, error)

    async def readiness(request: Request) -> Response:
        try:
            await pool.service.runs.check_ready()
        except Unavailable as error:
            return _not_ready(str(error))
        return JSONResponse({"status": "ready"})

    open_routes: list[BaseRoute] = [
        Route("/health", _health),
        Route("/readiness", readiness),
        *sign_in_routes(pool.service),
    ]
    open_routes += [route for protocol in protocols for route in protocol.open_routes]
    guard = Middleware(
        AccessGuard,
        config=pool.manifest.server,
        authenticator=Authenticator(lambda: pool.manifest, pool.service.keys.verifier),
        open_routes=open_routes,
        local_caller=pool.get_context().local_caller,
        local_admins=local_admins or LocalAdminPolicy(),
        allow_anonymous=allow_anonymous,
        error_response=error_response,
    )
    # Open routes come first, so that a request admitted without a credential cannot match a protected route.
    routes = [*open_routes, *_protected_routes(protocols), files_route(pool.service), _metrics_route(pool)]
    tracing = pool.get_context().observer.tracing
    trace_middleware = [Middleware(_continue_traces, tracing)] if tracing else []
    app = Starlette(
        routes=routes,
        middleware=[
            Middleware(TrailingSlashMiddleware, routes),
            guard,
            Middleware(remember_base_url, pool.service),
            *trace_middleware,
        ],
        exception_handlers=dict.fromkeys(
            (AgentPoolError, HTTPException, ClientDisconnected, ClientDisconnect, Exception), on_error
        ),
    )
    app.router.redirect_slashes = False
    app.state.pool = pool  # for agents' own routes, which get it as `request.state.pool`
    return app


def waiting_app(pool: AgentPool) -> Starlette:
    """The app of a daemon whose database keeps it from starting. All but `/health` gets 503 with the reason."""

    async def refuse(request: Request, error: Exception) -> Response:
        return _not_ready(pool.get_context().storage.outage or "The server is starting.")

    return Starlette(routes=[Route("/health", _health)], exception_handlers={HTTPException: refuse})


class StartupApp:
    """A daemon's app. It serves the first protocol at once, and holds other requests until the rest have loaded."""

    def __init__(
        self, pool: AgentPool, first: ProtocolRoutes, *, allow_anonymous: bool, local_admins: LocalAdminPolicy
    ) -> None:
        self._assemble = partial(assemble, pool, allow_anonymous=allow_anonymous, local_admins=local_admins)
        self._first = first
        self._app: ASGIApp = self._assemble([first])
        self._loaded = asyncio.Event()

    def complete(self, others: Sequence[ProtocolRoutes]) -> None:
        if others:
            self._app = self._assemble([self._first, *others])
        self._loaded.set()

    def abort(self) -> None:
        """Answer held and future requests with 503, unless loading has completed."""
        if not self._loaded.is_set():
            self._app = _problem_details(503, "The server stopped before it had started.")
            self._loaded.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (self._loaded.is_set() or self._is_served_first(scope)):
            await self._loaded.wait()
        await self._app(scope, receive, send)

    def _is_served_first(self, scope: Scope) -> bool:
        return is_under(scope, ["/health"]) or (is_under(scope, self._first.prefixes) and self._first.is_own(scope))


def _error_response(protocols: Sequence[ProtocolRoutes], scope: Scope, error: Exception) -> Response:
    """Convert an exception to a response, in the error format of the protocol that owns the path."""
    headers: Mapping[str, str] = {}
    match error:
        case ClientDisconnected() | ClientDisconnect():
            return Response(status_code=499)
        case BudgetExceeded():
            status, message = status_of(error), str(error)
            headers = {"retry-after": str(error.retry_after), **NO_RETRY}
        case TooManyRequests():
            status, message, headers = status_of(error), str(error), {"retry-after": str(error.retry_after)}
        case AgentPoolError():
            status, message = status_of(error), str(error)
        case HTTPException():
            status, message, headers = error.status_code, error.detail, error.headers or {}
            if status in (404, 405):
                message = f"{message}: {scope.get('method', 'GET')} {scope['path']}"
        case _:  # Starlette re-raises it, and the ASGI server logs it
            status, message = 500, UNEXPECTED_ERROR
    candidates = [protocol for protocol in protocols if is_under(scope, protocol.prefixes)]
    protocol = max(candidates, key=lambda candidate: candidate.is_own(scope), default=None)
    if isinstance(error, BudgetExceeded) and protocol and protocol.coded_error:
        response = protocol.coded_error(status, message, error.code)
    else:
        response = (protocol.error if protocol else _problem_details)(status, message)
    response.headers.update(headers)
    if status == 401 and is_under(scope, [FILES_PREFIX]):
        response.headers.append("www-authenticate", BROWSER_CHALLENGE)
    return response


async def _health(request: Request) -> Response:
    return JSONResponse({"status": "ok"})


def _not_ready(reason: str) -> Response:
    return JSONResponse({"status": "unavailable", "detail": reason}, 503)


def _problem_details(status: int, message: str) -> Response:
    return JSONResponse({"status": status, "detail": message}, status, media_type="application/problem+json")


def _protected_routes(protocols: Sequence[ProtocolRoutes]) -> list[BaseRoute]:
    """The protocols' routes. If several protocols have a path, each request to it goes to the one that owns it."""
    by_path: defaultdict[str, list[tuple[ProtocolRoutes, Route]]] = defaultdict(list)
    for protocol in protocols:
        for route in protocol.routes:
            if isinstance(route, Route):
                by_path[route.path].append((protocol, route))
    shared = [found for found in by_path.values() if found[0][0] is not found[-1][0]]
    conditional = [_ConditionalRoute(route, protocol.is_own) for found in shared for protocol, route in found]
    return [*conditional, *(route for protocol in protocols for route in protocol.routes)]


class _ConditionalRoute(Route):
    def __init__(self, route: Route, condition: Callable[[Scope], bool]) -> None:
        super().__init__(route.path, route.endpoint, methods=route.methods)
        self._condition = condition

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        found = super().matches(scope)
        return found if found[0] is Match.NONE or self._condition(scope) else (Match.NONE, {})


def _metrics_route(pool: AgentPool) -> Route:
    async def metrics(request: Request) -> Response:
        caller, server = caller_of(request), pool.manifest.server
        if not (caller.is_admin or (server.auth is None and caller.user == server.local_user.user)):
            raise Forbidden("Only an admin may read the metrics, which cover every user.")
        from agentpool.observability.exposition import CONTENT_TYPE, expose

        host = pool.get_context()
        text = await expose(host.observer.metrics, host.storage, host.models.breakers.states())
        # A scraper that kept its connection would only ever see one worker.
        headers = None if host.observer.metrics.worker is None else {"connection": "close"}
        return Response(text, headers=headers, media_type=CONTENT_TYPE)

    return Route("/metrics", metrics)


def _continue_traces(app: ASGIApp, tracing: Tracing) -> ASGIApp:
    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or not (traceparent := Headers(scope=scope).get("traceparent")):
            return await app(scope, receive, send)
        with tracing.continuing(traceparent):
            return await app(scope, receive, send)

    return middleware
