"""The SDK's server, which speaks both eras on any transport.

One client on the process's standard streams.

Streamable HTTP, at one address for both eras.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any, BinaryIO

import anyio
from mcp import MCPError
from mcp.server import Server
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings
from mcp_types import INVALID_PARAMS, CallToolRequestParams, ListToolsResult, PaginatedRequestParams
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from agentpool.errors import NotFound
from agentpool.service import PoolService
from agentpool_server.protocols.mcp.call import INPUT_SCHEMA, McpToolCall, Outcome, tool_for
from agentpool_server.protocols.mcp.caller import Context, McpCaller
from agentpool_server.shared.jsonrpc import (
    INVALID_REQUEST,
    error_response,
    http_error_body,
    peek_request_id,
    size_error,
)
from agentpool_server.shared.stdio import StdioLines
from agentpool_server.shared.web import ClientAddress, ProtocolRoutes, caller_of, is_served, public_url


def create_server(service: PoolService, peer_of: Callable[[Context], McpCaller]) -> Server[Any]:
    async def list_tools(context: Context, params: PaginatedRequestParams | None) -> ListToolsResult:
        return ListToolsResult(tools=[tool_for(node) for node in service.nodes_for(peer_of(context).caller).values()])

    async def call_tool(context: Context, params: CallToolRequestParams) -> Outcome:
        peer = peer_of(context)
        try:
            _ = service.nodes_for(peer.caller)[params.name]
        except NotFound as error:
            raise MCPError(INVALID_PARAMS, str(error)) from None
        return await McpToolCall(service, peer, params).serve()

    return Server(
        "agentpool",
        version=version("agentpool"),
        title=service.manifest.name,
        get_tool_input_schema=lambda _: INPUT_SCHEMA,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


async def serve_stdio(service: PoolService, reader: BinaryIO, writer: BinaryIO) -> None:
    """Serve one client over unbuffered streams, until it goes away."""
    caller = service.local_caller
    server = create_server(service, lambda context: McpCaller(context, caller))
    with anyio.CancelScope() as serving:
        streams = _Streams(StdioLines(reader, writer, int(service.manifest.server.max_body_size)), serving)
        async with stdio_server(streams, streams) as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())


class _Streams(anyio.AsyncFile[str]):
    """The streams as the SDK uses them. Its own reader has no size limit, and cannot be stopped by a signal."""

    def __init__(self, lines: StdioLines, serving: anyio.CancelScope) -> None:
        self._lines = lines
        self._serving = serving
        self._writing = anyio.Lock()

    async def readline(self) -> str:
        """A line that is too long is refused here, and the next is read."""
        while reason := size_error((line := await self._lines.read()).removesuffix(b"\n"), self._lines.limit):
            await self.write(json.dumps(error_response(INVALID_REQUEST, reason, peek_request_id(line))) + "\n")
        return line.decode(errors="replace")

    async def write(self, b: object) -> int:
        text = str(b)
        try:
            async with self._writing:
                await self._lines.write(text.encode())
        except OSError:  # no one reads any more
            self._serving.cancel()
        return len(text)

    async def flush(self) -> None:
        """Nothing is buffered."""


PATH = "/mcp"
IDLE_TIMEOUT = 12 * 3600
"""Seconds after which a handshake client has to shake hands again. It outlasts the pauses of a working day."""

_REST = "/api/v1"
_ENDED = "agentpool.mcp.ended"


def create_routes(service: PoolService) -> ProtocolRoutes:
    transports = StreamableHTTPSessionManager(
        create_server(service, partial(_peer_of, service)),
        # The guard has checked Host, Origin and size by now, against the manifest.
        security_settings=TransportSecuritySettings(enable_dns_rebinding_protection=False),
        max_request_body_size=int(service.manifest.server.max_body_size),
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


def _peer_of(service: PoolService, context: Context) -> McpCaller:
    request: Request | None = context.request
    assert request is not None
    rest_url = public_url(service, request) + _REST if is_served(request, _REST) else None
    return McpCaller(context, caller_of(request), rest_url, request.scope[_ENDED])


def _error(status: int, message: str) -> Response:
    return JSONResponse(http_error_body(status, message), status)


def _addresses(base: str) -> list[ClientAddress]:
    settings = {"mcpServers": {"agentpool": {"type": "http", "url": base + PATH}}}
    return [ClientAddress("MCP clients", base + PATH, json.dumps(settings))]
