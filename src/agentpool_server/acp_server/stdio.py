"""JSON-RPC messages, one to a line, over a process's standard streams.

The streams may be pipes, sockets, files or a terminal, and only blocking calls in threads work on all of those.
"""

from __future__ import annotations

import asyncio
import json
import re
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, TypeVar

from acp import RequestError
from pydantic import BaseModel, ConfigDict, ValidationError

CHUNK = 2**18
LAST_WORDS = 2
"""Seconds that requests other than prompts get to be answered once the input has ended."""

T = TypeVar("T")
RequestId = int | str | None

_LEADING_ID = re.compile(rb'\s*\{[^{]*?"id"\s*:\s*(?:(0|-?[1-9]\d{0,18})|"([\w.:-]*)")\s*,')


class _Envelope(BaseModel):
    """What the SDK relies on without checking."""

    model_config = ConfigDict(strict=True)

    id: RequestId = None
    method: str | None = None
    result: Any = None
    error: dict[str, Any] | None = None


class StdioTransport:
    """The SDK's `Transport`. A line that is too long or makes no sense is refused, and the next is read."""

    def __init__(self, reader: BinaryIO, writer: BinaryIO, max_line: int) -> None:
        self._reader = reader
        self._writer = writer
        self._max_line = max_line
        self._unread = b""
        self._unwritten = bytearray()
        self._unanswered: set[RequestId] = set()
        self._writing = False
        self._changed = asyncio.Condition()

    async def carry(self, conversation: Coroutine[Any, Any, None]) -> None:
        """Run a conversation over these streams. It is cancelled if the other side stops reading for good."""
        async with asyncio.TaskGroup() as tasks:
            talking = tasks.create_task(conversation)
            writing = tasks.create_task(self._write_out())
            await asyncio.wait([talking, writing], return_when=asyncio.FIRST_COMPLETED)
            talking.cancel()
            writing.cancel()

    async def send(self, message: dict[str, Any]) -> None:
        async with self._changed:
            await self._changed.wait_for(lambda: len(self._unwritten) < CHUNK)
            self._unwritten += json.dumps(message, separators=(",", ":")).encode() + b"\n"
            if "method" not in message:
                self._unanswered.discard(message["id"])
            self._changed.notify_all()

    async def receive(self) -> dict[str, Any] | None:
        while line := await _in_thread(self._read_line):
            try:
                if line.strip():
                    return self._decode(line)
            except RequestError as error:
                await self.send({"jsonrpc": "2.0", "id": _leading_id(line, error), "error": error.to_error_obj()})
        with suppress(TimeoutError):
            async with asyncio.timeout(LAST_WORDS), self._changed:
                await self._changed.wait_for(lambda: not (self._unanswered or self._unwritten or self._writing))
        return None

    async def close(self) -> None:
        """The streams stay open: they belong to the process."""

    def _decode(self, line: bytes) -> dict[str, Any]:
        if len(line.removesuffix(b"\n")) > self._max_line:
            raise RequestError(
                -32600, f"The message is over {self._max_line} bytes, which server.max_body_size allows."
            )
        try:
            message = json.loads(line)
            envelope = _Envelope.model_validate(message)
        except ValidationError:
            raise RequestError.invalid_request() from None
        except (ValueError, RecursionError):
            raise RequestError.parse_error() from None
        given = envelope.model_fields_set
        if envelope.method is None and not given & {"result", "error"}:
            raise RequestError.invalid_request()
        if "id" in given and envelope.method not in (None, "session/prompt"):
            self._unanswered.add(envelope.id)
        return message

    def _read_line(self) -> bytes:
        """The next line, or nothing at the end. Of one that is too long, just enough to show that."""
        line = bytearray()
        with suppress(ConnectionError):  # how a socket ends when its other side has left output unread
            while chunk := self._unread or self._reader.read(CHUNK):
                part, newline, self._unread = chunk.partition(b"\n")
                if len(line) <= self._max_line:
                    line += part
                if newline:
                    return bytes(line + newline)
        return bytes(line)

    async def _write_out(self) -> None:
        with suppress(OSError):
            while True:
                async with self._changed:
                    self._writing = False
                    self._changed.notify_all()
                    await self._changed.wait_for(lambda: self._unwritten)
                    data, self._unwritten, self._writing = self._unwritten, bytearray(), True
                await _in_thread(partial(self._write, data))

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

    threading.Thread(target=work, name="acp-stdio", daemon=True).start()
    return asyncio.wrap_future(future)


def _leading_id(line: bytes, error: RequestError) -> RequestId:
    """The id of a refused request, where it stands before the parameters. Without it, its sender would wait on."""
    if error.code == -32700 or not (found := _LEADING_ID.match(line[:200])):
        return None
    return int(found[1]) if found[1] else found[2].decode()
