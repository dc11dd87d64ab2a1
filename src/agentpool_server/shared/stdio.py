"""Line-based messaging over the process's standard streams, for ACP and MCP."""

from __future__ import annotations

import asyncio
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import BinaryIO, NamedTuple, TypeVar

CHUNK_SIZE = 2**18

T = TypeVar("T")


class StandardStreams(NamedTuple):
    """The original stdin and stdout, unbuffered. They stay open for the life of the process."""

    stdin: BinaryIO
    stdout: BinaryIO


class StdioLines:
    """Reads and writes one message per line. I/O runs in threads, as the streams may be files or a terminal."""

    def __init__(self, reader: BinaryIO, writer: BinaryIO, limit: int) -> None:
        self._reader = reader
        self._writer = writer
        self.limit = limit
        self._unread = b""

    async def read(self) -> bytes:
        """Return the next line, or `b""` at EOF. A line over the limit is truncated, but stays over the limit."""
        return await _in_thread(self._read)

    async def write(self, data: bytes | bytearray) -> None:
        """Write all the data. Calls must not overlap. Raises `OSError` if the reader has closed its end."""
        await _in_thread(partial(self._write, bytearray(data)))

    def _read(self) -> bytes:
        line = bytearray()
        with suppress(ConnectionError):  # a socket is reset if its peer closes with unread output
            while not line.endswith(b"\n") and (chunk := self._unread or self._reader.read(CHUNK_SIZE)):
                part, newline, self._unread = chunk.partition(b"\n")
                line += (part if len(line) <= self.limit else b"") + newline
        return bytes(line)

    def _write(self, data: bytearray) -> None:
        while data:
            del data[: self._writer.write(data)]


def reserve_standard_streams() -> StandardStreams:
    """Reserve stdin and stdout for the protocol. Other code and child processes get /dev/null and stderr instead."""
    streams = StandardStreams(
        os.fdopen(os.dup(0), "rb", 0, closefd=False), os.fdopen(os.dup(1), "wb", 0, closefd=False)
    )
    devnull = os.open(os.devnull, os.O_RDONLY)
    os.dup2(devnull, 0)
    os.close(devnull)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return streams


def _in_thread(call: Callable[[], T]) -> asyncio.Future[T]:
    """Run a call in a daemon thread. An executor's thread that blocks on a stream would prevent exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(call())
        except OSError as error:
            future.set_exception(error)

    threading.Thread(target=work, name="stdio", daemon=True).start()
    return asyncio.wrap_future(future)
