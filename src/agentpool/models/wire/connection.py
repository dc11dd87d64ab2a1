"""One HTTP/1.1 connection to a provider, parsed by httptools as its bytes arrive."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from typing import cast

import httptools
import httpx2

MAX_HEAD = 100 * 1024
MAX_UNREAD = 256 * 1024

Sink = Callable[[bytes], bool]
"""Takes a piece of a body, and says whether it has enough for now."""


class HttpConnection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._error: Exception | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._heard_at = 0.0
        self._sink: Sink | None = None
        self._paused = False
        self._reset()

    @property
    def reusable(self) -> bool:
        return self._complete and self._keep_alive and not self._body and self._error is None

    def is_silent(self) -> bool:
        """Whether the server has neither sent anything nor hung up. A busy event loop hears of that late."""
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    async def request(self, message: bytes, patience: float | None) -> None:
        """Send a request, and return once `status` and `headers` hold the response's."""
        self._reset()
        if self._error is None:
            self.transport.write(message)
        while not self.status:
            await self._news(patience)

    async def pour(self, sink: Sink, patience: float | None) -> bool:
        """Give `sink` the body until it has enough (True) or the body is over (False).

        The event loop calls it as bytes arrive, which spares waking a task that waits some forty frames deep.
        """
        self._sink = sink
        try:
            while self._drain() and not self._complete:
                await self._news(patience)
            return self._sink is None
        finally:
            self._sink = None

    def close(self) -> None:
        self._fail(httpx2.ReadError("The connection was closed."))

    def _reset(self) -> None:
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self._parser = httptools.HttpResponseParser(self)
        self._body: list[bytes] = []
        self._unread = 0
        self._complete = self._keep_alive = False

    def _drain(self) -> bool:
        """Give the sink all that is waiting, and say whether it wants more."""
        if self._sink and self._body:
            body, self._body, self._unread = self._body, [], 0
            if self._paused and self._error is None:
                self._paused = False
                self.transport.resume_reading()
            if self._sink(b"".join(body)):
                self._sink = None
        return self._sink is not None

    async def _news(self, patience: float | None) -> None:
        if self._error:
            raise self._error
        self._waiter = self._loop.create_future()
        if patience is not None:
            self._timer = self._loop.call_later(patience, self._time_out, patience)
        try:
            await self._waiter
        finally:
            if self._timer:
                self._timer.cancel()

    def _time_out(self, patience: float) -> None:
        if (left := self._heard_at + patience - self._loop.time()) > 0:
            self._timer = self._loop.call_later(left, self._time_out, patience)
        else:
            self._fail(httpx2.ReadTimeout("The server sent nothing in time."))

    def _fail(self, error: Exception) -> None:
        if self._error is None:
            self._error = error
            self.transport.abort()
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    # The event loop calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._unread += len(data)
        self._heard_at = self._loop.time()
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fail(httpx2.RemoteProtocolError(f"The server's answer is not HTTP: {error}"))
        if self._sink and self._waiter and not self._waiter.done():
            try:
                if self._drain() and not self._complete:
                    return
            except Exception as error:  # it belongs to the task that waits, not to the loop
                self._waiter.set_exception(error)
        if not self.status and self._unread > MAX_HEAD:
            self._fail(httpx2.RemoteProtocolError("The server's headers are too long."))
        elif self._unread > MAX_UNREAD and not self._paused and self._error is None:
            self._paused = True
            self.transport.pause_reading()
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        if exc:
            self._error = self._error or httpx2.ReadError(str(exc))
        elif self._error is None:
            framed = any(name.lower() in (b"content-length", b"transfer-encoding") for name, _ in self.headers)
            self._complete |= bool(self.status) and not framed
            self._error = httpx2.RemoteProtocolError("The server hung up before its answer was complete.")
        self._wake()

    # The parser calls these.

    def on_message_begin(self) -> None:
        if self._complete:  # it must not pass as the answer to the next request
            raise httptools.HttpParserError("an answer to no request")
        self.headers = []

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self._keep_alive = status, self._parser.should_keep_alive()

    def on_body(self, body: bytes) -> None:
        self._body.append(body)

    def on_message_complete(self) -> None:
        self._complete = bool(self.status)
