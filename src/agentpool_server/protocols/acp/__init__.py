"""The Agent Client Protocol, version 1, for editors."""

from __future__ import annotations

import json
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import BinaryIO

from starlette.responses import JSONResponse
from starlette.routing import Route, WebSocketRoute
from starlette.types import ASGIApp

from agentpool.service import PoolService
from agentpool_server.shared.addresses import ClientAddress, program_path
from agentpool_server.shared.lazy import LazyEndpoint
from agentpool_server.shared.web import ProtocolRoutes

__all__ = ["create_routes", "serve_stdio"]


def create_routes(service: PoolService) -> ProtocolRoutes:
    def prepare() -> AbstractAsyncContextManager[ASGIApp]:
        from agentpool_server.protocols.acp.transports import AcpEndpoint

        return AcpEndpoint(service).serve()

    endpoint = LazyEndpoint(prepare)
    return ProtocolRoutes(
        prefixes=("/acp",),
        routes=[Route("/acp", endpoint, methods=["GET", "POST", "DELETE"]), WebSocketRoute("/acp", endpoint)],
        error=lambda status, message: JSONResponse({"error": message}, status),
        addresses=partial(_addresses, service),
        lifespan=endpoint.lifespan,
    )


async def serve_stdio(service: PoolService, reader: BinaryIO, writer: BinaryIO) -> None:
    """Serve one editor over unbuffered streams, until it disconnects."""
    from agentpool_server.protocols.acp.handler import AcpHandler
    from agentpool_server.protocols.acp.transports import StdioTransport

    transport = StdioTransport(reader, writer, service.manifest.server)
    await transport.run(AcpHandler(service, service.local_caller, transport).serve())


def _addresses(service: PoolService, url: str) -> list[ClientAddress]:
    addresses = [ClientAddress("ACP editors", f"{url}/acp (WebSocket or HTTP)", _editor_settings("attach", url))]
    # A database server's URL may contain a password and is never printed, so the manifest has to name it.
    if (manifest := service.manifest.path) and (service.manifest.storage.url or not service.has_database_server):
        args = ["serve", str(manifest.absolute()), "--protocol", "acp"]
        if (database := service.database_file) and database.parent != service.manifest.folder / ".agentpool":
            args += ["--db", f"sqlite:///{database}"]
        addresses.append(ClientAddress("ACP editors, without this daemon", "stdio", _editor_settings(*args)))
    return addresses


def _editor_settings(*args: str) -> str:
    settings = {"agent_servers": {"agentpool": {"type": "custom", "command": program_path(), "args": args}}}
    return json.dumps(settings, ensure_ascii=False)
