"""One client on the process's standard streams."""

from __future__ import annotations

import logging
from contextlib import suppress
from typing import BinaryIO

import anyio
from anyio import to_thread
from mcp.server.stdio import stdio_server

from agentpool.pool import AgentPool
from agentpool_server.mcp_server.peer import Peer
from agentpool_server.mcp_server.server import create_server

logger = logging.getLogger(__name__)

CHUNK = 2**18


async def serve_stdio(pool: AgentPool, reader: BinaryIO, writer: BinaryIO) -> None:
    """Serve one client over unbuffered streams, until it goes away."""
    caller = pool.get_context().local_caller
    server = create_server(pool, lambda context: Peer(context, caller))
    with anyio.CancelScope() as serving:
        lines = _Lines(reader, writer, int(pool.manifest.server.max_body_size), serving)
        async with stdio_server(lines, lines) as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())


class _Lines(anyio.AsyncFile[str]):
    """The streams as the SDK uses them. Its own reader has no size limit, and cannot be stopped by a signal."""

    def __init__(self, reader: BinaryIO, writer: BinaryIO, max_line: int, serving: anyio.CancelScope) -> None:
        self._reader = reader
        self._writer = writer
        self._max_line = max_line
        self._serving = serving
        self._unread = b""

    async def readline(self) -> str:
        return (await to_thread.run_sync(self._read_line, abandon_on_cancel=True)).decode(errors="replace")

    async def write(self, b: object) -> int:
        text = str(b)
        try:
            await to_thread.run_sync(self._write, bytearray(text, "utf-8"), abandon_on_cancel=True)
        except OSError:  # no one reads any more
            self._serving.cancel()
        return len(text)

    async def flush(self) -> None:
        """Nothing is buffered."""

    def _read_line(self) -> bytes:
        """A line that is too long is cut short, which the SDK answers with a parse error."""
        line = bytearray()
        with suppress(ConnectionError):  # how a socket ends when its other side has left output unread
            while not line.endswith(b"\n") and (chunk := self._unread or self._reader.read(CHUNK)):
                part, newline, self._unread = chunk.partition(b"\n")
                line += (part if len(line) <= self._max_line else b"") + newline
        if len(line.removesuffix(b"\n")) > self._max_line:
            logger.warning("A message is over the %d bytes that server.max_body_size allows.", self._max_line)
        return bytes(line[: self._max_line])

    def _write(self, data: bytearray) -> None:
        while data:
            del data[: self._writer.write(data)]
