"""The SDK's JSON-RPC and HTTP+JSON routes, once for all nodes, and kept from falling silent."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import RequestHandler
from a2a.server.routes import ServerCallContextBuilder, create_jsonrpc_routes, create_rest_routes
from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from agentpool.errors import TooManyRequests
from agentpool.nodes.node import AnyNode
from agentpool.pool import AgentPool
from agentpool.requests import Caller
from agentpool_server.a2a_server.cards import PREFIX
from agentpool_server.a2a_server.errors import throttled
from agentpool_server.a2a_server.frames import KEEP_ALIVE, A2aFrameWriter
from agentpool_server.streams import HEADERS
from agentpool_server.web import caller_of

Endpoint = Callable[[Request], Coroutine[Any, Any, Response]]


@dataclass(slots=True)
class A2aCall:
    """Who asks which node."""

    caller: Caller
    node: AnyNode
    legacy: bool
    """The client speaks 0.3."""
    accepted: bool = False
    """The answer will be a task, so its HTTP status can be sent ahead of it."""
    frames: A2aFrameWriter = field(default_factory=A2aFrameWriter)

    @staticmethod
    def of(context: ServerCallContext) -> A2aCall:
        return context.state["call"]


class _Contexts(ServerCallContextBuilder):
    def build(self, request: Request) -> ServerCallContext:
        call: A2aCall = request.state.a2a_call
        # The SDK refuses a 1.0 method that comes without this header, though the method's name tells the version.
        headers = {"a2a-version": request.headers.get("a2a-version") or ("0.3" if call.legacy else "1.0")}
        return ServerCallContext(state={"call": call, "headers": headers})


def routes_of(pool: AgentPool, handler: RequestHandler) -> list[Route]:
    contexts, base = _Contexts(), f"{PREFIX}/{{name}}"
    routes = [
        *create_jsonrpc_routes(handler, base, contexts, enable_v0_3_compat=True),
        *create_jsonrpc_routes(handler, f"{base}/", contexts, enable_v0_3_compat=True),
        # Without 0.3, for which the SDK cannot read a client's webhook, nor delete one.
        *create_rest_routes(handler, contexts, path_prefix=f"{base}/rest"),
    ]
    return [
        Route(route.path, partial(_respond, pool, route.endpoint), methods=route.methods)
        for route in routes
        if isinstance(route, Route)  # the rest is a mount for tenants, which would catch every path
    ]


async def _respond(pool: AgentPool, endpoint: Endpoint, request: Request) -> Response:
    node = pool.nodes_for(caller_of(request))[request.path_params["name"]]
    await request.body()  # here, since the SDK would turn a 413 into something else
    call = request.state.a2a_call = A2aCall(caller_of(request), node, await _is_legacy(request))
    throttled.set(refusals := list[TooManyRequests]())
    answering = asyncio.create_task(endpoint(request))
    try:
        while not await _finishes_soon(answering):
            if call.accepted:
                return StreamingResponse(_padded(answering), headers=HEADERS, media_type="application/json")
    except asyncio.CancelledError:
        answering.cancel()
        raise
    response = answering.result()
    if refusals:
        raise refusals[0]
    return call.frames.taking_over(response) if isinstance(response, EventSourceResponse) else response


async def _is_legacy(request: Request) -> bool:
    try:
        return "/" in (await request.json())["method"]
    except (ValueError, LookupError, TypeError, RecursionError):  # HTTP+JSON, or a mistake that the SDK reports
        return False


async def _finishes_soon(answering: asyncio.Task[Response]) -> bool:
    await asyncio.wait([answering], timeout=KEEP_ALIVE)
    return answering.done()


async def _padded(answering: asyncio.Task[Response]) -> AsyncGenerator[bytes]:
    """JSON may begin with any amount of white space."""
    try:
        yield b" "
        while not await _finishes_soon(answering):
            yield b" "
        yield bytes(answering.result().body)
    finally:
        answering.cancel()
