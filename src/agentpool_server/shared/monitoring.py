"""What HTTP adds to observability: `/metrics`, and the trace that a request belongs to."""

from __future__ import annotations

from typing import TYPE_CHECKING

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from agentpool.errors import Forbidden
from agentpool.pool import AgentPool
from agentpool_server.shared.web import caller_of

if TYPE_CHECKING:
    from agentpool.observability.tracing import Tracing


def metrics_route(pool: AgentPool) -> Route:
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


def trace_middleware(pool: AgentPool) -> list[Middleware]:
    tracing = pool.get_context().observer.tracing
    return [Middleware(_continuing_traces, tracing)] if tracing else []


def _continuing_traces(app: ASGIApp, tracing: Tracing) -> ASGIApp:
    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or not (traceparent := Headers(scope=scope).get("traceparent")):
            return await app(scope, receive, send)
        with tracing.continuing(traceparent):
            return await app(scope, receive, send)

    return answer
