"""One client on the process's standard streams."""

from __future__ import annotations

import json
from typing import BinaryIO

import anyio
from mcp.server.stdio import stdio_server

from agentpool.pool import AgentPool
from agentpool_server.jsonrpc import INVALID_REQUEST, error_response, excess, leading_id
from agentpool_server.mcp_server.peer import McpCaller
from agentpool_server.mcp_server.server import create_server
from agentpool_server.stdio import StdinLines


async def serve_stdio(pool: AgentPool, reader: BinaryIO, writer: BinaryIO) -> None:
    """Serve one client over unbuffered streams, until it goes away."""
    caller = pool.get_context().local_caller
    server = create_server(pool, lambda context: McpCaller(context, caller))
    with anyio.CancelScope() as serving:
        streams = _Streams(StdinLines(reader, writer, int(pool.manifest.server.max_body_size)), serving)
        async with stdio_server(streams, streams) as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())


class _Streams(anyio.AsyncFile[str]):
    """The streams as the SDK uses them. Its own reader has no size limit, and cannot be stopped by a signal."""

    def __init__(self, lines: StdinLines, serving: anyio.CancelScope) -> None:
        self._lines = lines
        self._serving = serving
        self._writing = anyio.Lock()

    async def readline(self) -> str:
        """A line that is too long is refused here, and the next is read."""
        while reason := excess((line := await self._lines.read()).removesuffix(b"\n"), self._lines.limit):
            await self.write(json.dumps(error_response(INVALID_REQUEST, reason, leading_id(line))) + "\n")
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
