"""The Model Context Protocol: every node is a tool, over Streamable HTTP or stdio.

One address serves both the handshake versions of the protocol (2025 and earlier) and the stateless versions (2026).
"""

from __future__ import annotations

import json
from contextlib import AbstractAsyncContextManager
from typing import BinaryIO

from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from agentpool.service import PoolService
from agentpool_server.shared.addresses import ClientAddress
from agentpool_server.shared.jsonrpc import http_error_body
from agentpool_server.shared.lazy import LazyEndpoint
from agentpool_server.shared.web import ProtocolRoutes

PATH = "/mcp"


def create_routes(service: PoolService) -> ProtocolRoutes:
    def prepare() -> AbstractAsyncContextManager[ASGIApp]:
        from agentpool_server.protocols.mcp.server import serve_http

        return serve_http(service)

    endpoint = LazyEndpoint(prepare)
    return ProtocolRoutes(
        prefixes=(PATH,),
        # No GET: nothing is sent outside a call, and its endless stream would delay every shutdown.
        routes=[Route(PATH, endpoint, methods=["POST", "DELETE"])],
        error=_error,
        addresses=_addresses,
        lifespan=endpoint.lifespan,
    )


async def serve_stdio(service: PoolService, reader: BinaryIO, writer: BinaryIO) -> None:
    """Serve one client over unbuffered streams, until it disconnects."""
    from agentpool_server.protocols.mcp.server import serve_streams

    await serve_streams(service, reader, writer)


def _error(status: int, message: str) -> Response:
    return JSONResponse(http_error_body(status, message), status)


def _addresses(base: str) -> list[ClientAddress]:
    settings = {"mcpServers": {"agentpool": {"type": "http", "url": base + PATH}}}
    return [ClientAddress("MCP clients", base + PATH, json.dumps(settings))]
