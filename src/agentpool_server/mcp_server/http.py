"""Streamable HTTP, at one address for both eras."""

from __future__ import annotations

import json
from functools import partial

import anyio
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from agentpool.pool import AgentPool
from agentpool_server import jsonrpc
from agentpool_server.mcp_server.peer import Context, McpCaller
from agentpool_server.mcp_server.server import create_server
from agentpool_server.web import ClientAddress, ProtocolRoutes, caller_of, is_served, public_url

PATH = "/mcp"
IDLE_TIMEOUT = 12 * 3600
"""Seconds after which a handshake client has to shake hands again. It outlasts the pauses of a working day."""

_REST = "/api/v1"
_ENDED = "agentpool.mcp.ended"


def create_routes(pool: AgentPool) -> ProtocolRoutes:
    transports = StreamableHTTPSessionManager(
        create_server(pool, partial(_peer_of, pool)),
        # The guard has checked Host, Origin and size by now, against the manifest.
        security_settings=TransportSecuritySettings(enable_dns_rebinding_protection=False),
        max_request_body_size=int(pool.manifest.server.max_body_size),
        session_idle_timeout=IDLE_TIMEOUT,
    )
    return ProtocolRoutes(
        prefixes=(PATH,),
        # No GET: nothing is sent outside a call, and its endless stream would hold up every shutdown.
        routes=[Route(PATH, _Endpoint(transports), methods=["POST", "DELETE"])],
        error=_error,
        addresses=_addresses,
        lifespan=transports.run,
    )


class _Endpoint:
    """In the handshake era the SDK lets a handler work on after its connection has closed. This tells the handler."""

    def __init__(self, transports: StreamableHTTPSessionManager) -> None:
        self._transports = transports

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        # Read here, since the SDK would take the guard's refusal of a body for a fault of its own.
        unread: list[Message] = [{"type": "http.request", "body": await request.body()}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        # By this the SDK keeps a handshake's session to the caller who opened it.
        scope["user"] = AuthenticatedUser(AccessToken(token="", client_id=repr(caller_of(request)), scopes=[]))
        ended = scope[_ENDED] = anyio.Event()
        try:
            await self._transports.handle_request(scope, replay, send)
        finally:
            ended.set()


def _peer_of(pool: AgentPool, context: Context) -> McpCaller:
    request: Request | None = context.request
    assert request is not None
    rest_url = public_url(pool, request) + _REST if is_served(request, _REST) else None
    return McpCaller(context, caller_of(request), rest_url, request.scope[_ENDED])


def _error(status: int, message: str) -> Response:
    return JSONResponse(jsonrpc.refusal(status, message), status)


def _addresses(base: str) -> list[ClientAddress]:
    settings = {"mcpServers": {"agentpool": {"type": "http", "url": base + PATH}}}
    return [ClientAddress("MCP clients", base + PATH, json.dumps(settings))]
