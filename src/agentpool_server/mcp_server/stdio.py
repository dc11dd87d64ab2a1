"""One client on the process's standard streams."""

from __future__ import annotations

import asyncio
import json
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import BinaryIO, TypeVar

import anyio
from mcp.server.stdio import stdio_server
from mcp_types import INVALID_REQUEST, RequestId
from pydantic import BaseModel, TypeAdapter, ValidationError

from agentpool.pool import AgentPool
from agentpool_server.mcp_server.peer import Peer
from agentpool_server.mcp_server.server import create_server

CHUNK = 2**18

T = TypeVar("T")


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
        self._writing = anyio.Lock()

    async def readline(self) -> str:
        """A line that is too long is refused here, and the next is read."""
        while True:
            line = await _in_thread(self._read_line)
            if len(line.removesuffix(b"\n")) <= self._max_line:
                return line.decode(errors="replace")
            message = f"The message is over {self._max_line} bytes, which server.max_body_size allows."
            error = {"code": INVALID_REQUEST, "message": message}
            await self.write(json.dumps({"jsonrpc": "2.0", "id": _leading_id(line), "error": error}) + "\n")

    async def write(self, b: object) -> int:
        text = str(b)
        data = bytearray(text, "utf-8")
        try:
            async with self._writing:
                await _in_thread(partial(self._write, data))
        except OSError:  # no one reads any more
            self._serving.cancel()
        return len(text)

    async def flush(self) -> None:
        """Nothing is buffered."""

    def _read_line(self) -> bytes:
        """The next line, or nothing at the end. Of one that is too long, just enough to show that."""
        line = bytearray()
        with suppress(ConnectionError):  # how a socket ends when its other side has left output unread
            while not line.endswith(b"\n") and (chunk := self._unread or self._reader.read(CHUNK)):
                part, newline, self._unread = chunk.partition(b"\n")
                line += (part if len(line) <= self._max_line else b"") + newline
        return bytes(line)

    def _write(self, data: bytearray) -> None:
        while data:
            del data[: self._writer.write(data)]


def _in_thread(call: Callable[[], T]) -> asyncio.Future[T]:
    """A pool's thread that is blocked on a stream would keep the process from exiting. This one does not."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(call())
        except OSError as error:
            future.set_exception(error)

    threading.Thread(target=work, name="mcp-stdio", daemon=True).start()
    return asyncio.wrap_future(future)


class _Envelope(BaseModel):
    id: RequestId


def _leading_id(line: bytes) -> RequestId | None:
    """The id of a refused request, where it stands near the start. Without it, its sender would wait on."""
    try:
        return TypeAdapter(_Envelope).validate_json(line[:200], experimental_allow_partial=True).id
    except ValidationError:
        return None
