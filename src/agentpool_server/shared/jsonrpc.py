"""JSON-RPC beneath the protocols' SDKs: errors for rejected messages, and one message per line over stdio."""

from __future__ import annotations

import asyncio
import os
import re
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, NamedTuple, TypeVar

from agentpool.errors import InvalidRequest
from agentpool.manifest import ServerConfig

T = TypeVar("T")

RequestId = int | str | None

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603


CHUNK_SIZE = 2**18

_LEADING_ID = re.compile(rb'\s*\{[^{]*?"id"\s*:\s*(?:(0|-?[1-9]\d{0,18})|"([\w.:-]*)")\s*,')


def error_response(code: int, message: str, request_id: RequestId = None) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": message}}


def http_error_body(status: int, message: str) -> dict[str, Any]:
    """Return the JSON-RPC error to send with an HTTP error status."""
    return error_response(INTERNAL_ERROR if status >= 500 else INVALID_REQUEST, message)


def limit_error(data: bytes, config: ServerConfig) -> str | None:
    """Return an error message if a message is too large, or its JSON is too deep or has too many values."""
    if len(data) > config.max_body_size:
        return f"The message is over {int(config.max_body_size)} bytes, which server.max_body_size allows."
    try:
        config.json_meter().check(data)
    except InvalidRequest as error:
        return str(error)
    return None


def peek_request_id(data: bytes) -> RequestId:
    """Find the id of an unparsed request, if it precedes the params. A client ignores an error without its id."""
    if not (found := _LEADING_ID.match(data[:200])):
        return None
    return int(found[1]) if found[1] else found[2].decode()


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
        return await in_daemon_thread(self._read)

    async def write(self, data: bytes | bytearray) -> None:
        """Write all the data. Calls must not overlap. Raises `OSError` if the reader has closed its end."""
        await in_daemon_thread(partial(self._write, bytearray(data)))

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


def in_daemon_thread(call: Callable[[], T]) -> asyncio.Future[T]:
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
