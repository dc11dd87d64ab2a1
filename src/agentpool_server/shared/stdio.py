"""Serves one client on the process's standard streams, which nothing else may touch."""

from __future__ import annotations

import asyncio
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, TypeVar

if TYPE_CHECKING:
    from types import ModuleType

    from agentpool.pool import AgentPool

DRAIN_TIMEOUT = 2
"""Short, because a client that has let go of its child process soon kills it."""
CHUNK = 2**18

T = TypeVar("T")


class StandardStreams(NamedTuple):
    """The real standard streams, unbuffered. They stay open for as long as the process lives."""

    stdin: BinaryIO
    stdout: BinaryIO


class StdinLines:
    """One message to a line. The streams may be pipes, sockets, files or a terminal, so threads do the blocking."""

    def __init__(self, reader: BinaryIO, writer: BinaryIO, limit: int) -> None:
        self._reader = reader
        self._writer = writer
        self.limit = limit
        self._unread = b""

    async def read(self) -> bytes:
        """The next line, or nothing at the end. Of one that is too long, just enough to show that."""
        return await _in_thread(self._read)

    async def write(self, data: bytes | bytearray) -> None:
        """One call at a time. Raises `OSError` if no one reads any more."""
        await _in_thread(partial(self._write, bytearray(data)))

    def _read(self) -> bytes:
        line = bytearray()
        with suppress(ConnectionError):  # how a socket ends when its other side has left output unread
            while not line.endswith(b"\n") and (chunk := self._unread or self._reader.read(CHUNK)):
                part, newline, self._unread = chunk.partition(b"\n")
                line += (part if len(line) <= self.limit else b"") + newline
        return bytes(line)

    def _write(self, data: bytearray) -> None:
        while data:
            del data[: self._writer.write(data)]


def take_wire() -> StandardStreams:
    """From here on, whatever prints reaches stderr and whatever reads gets nothing, in child processes too."""
    wire = StandardStreams(os.fdopen(os.dup(0), "rb", 0, closefd=False), os.fdopen(os.dup(1), "wb", 0, closefd=False))
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return wire


async def serve(pool: AgentPool, package: ModuleType, wire: StandardStreams) -> None:
    """Serve a protocol until the input ends or this is cancelled."""
    async with pool:
        with suppress(asyncio.CancelledError):
            await asyncio.create_task(package.serve_stdio(pool.service, *wire))
        await pool.service.runs.drain(min(DRAIN_TIMEOUT, pool.manifest.server.drain_timeout))


def _in_thread(call: Callable[[], T]) -> asyncio.Future[T]:
    """A pool's thread that is blocked on a stream would keep the process from exiting. This one does not."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(call())
        except OSError as error:
            future.set_exception(error)

    threading.Thread(target=work, name="stdio", daemon=True).start()
    return asyncio.wrap_future(future)
