"""An HTTP/1.1 transport for httpx2, on the event loop's own sockets and httptools' parser.

httpx2's default transport spends three times the CPU on each chunk. aiohttp would not, but it adds 0.4 s and 11 MiB to
every start.
"""

from __future__ import annotations

import asyncio
import re
import socket
import ssl
import time
from base64 import b64encode
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import cached_property, partial
from typing import cast

import httptools
import httpx2
from aiohappyeyeballs import start_connection  # pyright: ignore[reportUnknownVariableType]

MAX_IDLE_CONNECTIONS = 100
IDLE_SECONDS = 15.0
CHECK_AFTER_SECONDS = 0.5
"""A connection that was idle for longer is checked before it is used. Many servers hang up after 2 or 5 seconds."""
MAX_HEAD_BYTES = 100 * 1024
MAX_UNREAD_BYTES = 256 * 1024
_HAPPY_EYEBALLS_DELAY = 0.25
_TIMEOUT_STEPS = 50
_HEADER = re.compile(rb"[-!#$%&'*+.^_`|~0-9a-zA-Z]+: [^\r\n\0]*")

_EMPTY_FIELD = rb'"\w++": ?(?:""|null|\[]),? ?|"(?:role|type)": ?"\w++",? ?'
_EMPTY_DELTA = rb'(?>.*"(?:delta": ?|choices": ?(?=\[])))(?:""|\[]|\{(?:%b)*+})' % _EMPTY_FIELD
_PINGS = re.compile(rb'(?:\s|:.*|event:.*|data: ?\{(?:"type": ?"(?:ping|keepalive)"|%b).*)*+' % _EMPTY_DELTA)
"""What servers send to keep a connection open while they have no output: comments, pings and empty deltas."""

_Origin = tuple[str, str, int]

Consumer = Callable[[bytes], bool]
"""Takes a piece of a body, and returns whether the reading task must wake up."""


class HttpTransport(httpx2.AsyncBaseTransport):
    """Sends requests over a pool of connections, with or without TLS, directly or through an `http://` proxy."""

    def __init__(self, proxy: httpx2.Proxy | None = None) -> None:
        self._proxy = proxy
        credentials = proxy and proxy.raw_auth
        self._proxy_headers = (
            [(b"Proxy-Authorization", b"Basic " + b64encode(b":".join(credentials)))] if credentials else []
        )
        self._idle: defaultdict[_Origin, deque[tuple[_Connection, float]]] = defaultdict(deque)
        self._busy: set[_Connection] = set()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url, timeouts = request.url, request.extensions.get("timeout", {})
        if url.scheme not in ("http", "https"):
            raise httpx2.UnsupportedProtocol(f"{url.scheme!r} is neither http nor https.")
        target, headers = url.raw_path, request.headers.raw
        if self._proxy and url.scheme == "http":
            target, headers = b"http://" + url.netloc + target, headers + self._proxy_headers
        body = await request.aread()
        if body and "transfer-encoding" in request.headers:
            body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
        message = _encode_head(request.method, target, headers) + body

        origin = _origin(url)
        connection = self._take_idle(origin) or await self._connect(origin, timeouts.get("connect"))
        self._busy.add(connection)
        release = partial(self._release, origin, connection)
        try:
            await connection.request(message, timeouts.get("read"))
        except BaseException:
            release()
            raise
        stream = ResponseBody(connection, timeouts.get("read"), release)
        return httpx2.Response(connection.status, headers=connection.headers, stream=stream)

    async def aclose(self) -> None:
        for connection in (*self._busy, *(connection for idle in self._idle.values() for connection, _ in idle)):
            connection.close()
        self._idle.clear()
        await asyncio.sleep(0)  # the event loop closes the sockets in its next iteration

    @cached_property
    def _tls_context(self) -> ssl.SSLContext:
        """Trusts the system's certificate authorities, or those of SSL_CERT_FILE or SSL_CERT_DIR."""
        context = httpx2.create_ssl_context()
        context.set_alpn_protocols(["http/1.1"])
        return context

    def _take_idle(self, origin: _Origin) -> _Connection | None:
        idle = self._idle[origin]
        while idle:
            connection, since = idle.pop()
            idle_for = time.monotonic() - since
            is_fresh = connection.reusable and idle_for < IDLE_SECONDS
            if is_fresh and (idle_for < CHECK_AFTER_SECONDS or connection.is_silent()):
                return connection
            connection.close()
        return None

    def _release(self, origin: _Origin, connection: _Connection) -> None:
        self._busy.discard(connection)
        if not connection.reusable:
            connection.close()
            return
        idle, now = self._idle[origin], time.monotonic()
        idle.append((connection, now))
        while len(idle) > MAX_IDLE_CONNECTIONS or now - idle[0][1] > IDLE_SECONDS:
            idle.popleft()[0].close()

    async def _connect(self, origin: _Origin, seconds: float | None) -> _Connection:
        _, host, port = _origin(self._proxy.url) if self._proxy else origin
        loop = asyncio.get_running_loop()
        try:
            async with _load_tolerant_timeout(seconds):
                addresses = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
                sock = await start_connection(addresses, happy_eyeballs_delay=_HAPPY_EYEBALLS_DELAY)
                _, connection = await loop.create_connection(partial(_Connection, sock), sock=sock)
                if origin[0] == "https":
                    await self._start_tls(connection, *origin[1:])
                return connection
        except TimeoutError as error:
            raise httpx2.ConnectTimeout(f"{host} did not accept a connection in time.") from error
        except OSError as error:
            raise httpx2.ConnectError(str(error)) from error

    async def _start_tls(self, connection: _Connection, host: str, port: int) -> None:
        try:
            if self._proxy:
                address = (f"[{host}]:{port}" if ":" in host else f"{host}:{port}").encode()
                head = _encode_head("CONNECT", address, [(b"Host", address), *self._proxy_headers])
                await connection.request(head, None)
                if connection.status >= 300:
                    raise httpx2.ProxyError(f"The proxy answered HTTP {connection.status}.")
            loop = asyncio.get_running_loop()
            secured = await loop.start_tls(connection.transport, connection, self._tls_context, server_hostname=host)
            connection.transport = cast(asyncio.Transport, secured)
        except BaseException:
            connection.close()
            raise


class ResponseBody(httpx2.AsyncByteStream):
    """A response's body, which can be iterated or fed to a consumer."""

    def __init__(self, connection: _Connection, read_timeout: float | None, release: Callable[[], None]) -> None:
        self._connection: _Connection | None = connection
        self._read_timeout = read_timeout
        self._release = release

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        pieces: list[bytes] = []

        def take(piece: bytes) -> bool:
            pieces.append(piece)
            return True

        if await self.feed(take):
            return pieces[0]
        raise StopAsyncIteration

    async def feed(self, consumer: Consumer) -> bool:
        """Pass the body to `consumer` until it returns True. Returns False if the body ended first.

        The event loop calls `consumer` as bytes arrive. That avoids waking a task that waits forty frames deep.
        """
        if self._connection is None:
            raise httpx2.StreamClosed
        return await self._connection.feed(consumer, self._read_timeout)

    async def aclose(self) -> None:
        if self._connection:
            self._connection = None
            self._release()


class _Connection(asyncio.Protocol):
    """One connection to a server. Responses are parsed as their bytes arrive."""

    transport: asyncio.Transport

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._error: Exception | None = None
        self._consumer: Consumer | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._silent_since = 0.0
        self._paused = False
        self._reset()

    @property
    def reusable(self) -> bool:
        return self._complete and self._keep_alive and not self._body and self._error is None

    def is_silent(self) -> bool:
        """Whether the server has neither sent anything nor hung up. A busy event loop would notice that late."""
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    async def request(self, message: bytes, seconds: float | None) -> None:
        """Send a request, and return once `status` and `headers` are those of its response."""
        self._reset()
        if self._error is None:
            self.transport.write(message)
        while not self.status:
            await self._wait_for_data(seconds)

    async def feed(self, consumer: Consumer, seconds: float | None) -> bool:
        """See `ResponseBody.feed`."""
        self._consumer = consumer
        try:
            while self._deliver() and not self._complete:
                await self._wait_for_data(seconds)
            return self._consumer is None
        finally:
            self._consumer = None

    def close(self) -> None:
        self._fail(httpx2.ReadError("The connection was closed."))

    def _reset(self) -> None:
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self._parser = httptools.HttpResponseParser(self)
        self._body: list[bytes] = []
        self._unread = 0
        self._complete = self._keep_alive = False
        self._has_progressed = True
        """Whether anything but pings has arrived since the last wait began."""

    def _deliver(self) -> bool:
        """Pass the unread body to the consumer, and return whether it takes more."""
        if self._consumer and self._body:
            body, self._body, self._unread = self._body, [], 0
            if self._paused and self._error is None:
                self._paused = False
                self.transport.resume_reading()
            if self._consumer(b"".join(body)):
                self._consumer = None
        return self._consumer is not None

    async def _wait_for_data(self, seconds: float | None) -> None:
        if self._error:
            raise self._error
        self._waiter = self._loop.create_future()
        if self._has_progressed:
            self._has_progressed, self._silent_since = False, self._loop.time()
        if seconds is not None:
            self._time_out(seconds)
        try:
            await self._waiter
        finally:
            if self._timer:
                self._timer.cancel()

    def _time_out(self, seconds: float) -> None:
        if (left := self._silent_since + seconds - self._loop.time()) > 0:
            self._timer = self._loop.call_later(left, self._time_out, seconds)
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

    # Callbacks of the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._unread += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fail(httpx2.RemoteProtocolError(f"The server's answer is not HTTP: {error}"))
        if self._consumer and self._waiter and not self._waiter.done():
            try:
                if self._deliver() and not self._complete:
                    return
            except Exception as error:  # the consumer's error belongs to the reading task, not to the event loop
                self._waiter.set_exception(error)
        if not self.status and self._unread > MAX_HEAD_BYTES:
            self._fail(httpx2.RemoteProtocolError("The server's headers are too long."))
        elif self._unread > MAX_UNREAD_BYTES and not self._paused and self._error is None:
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

    # Callbacks of the parser.

    def on_message_begin(self) -> None:
        if self._complete:  # an extra response must not be taken for the answer to the next request
            raise httptools.HttpParserError("an answer to no request")
        self.headers = []

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self._keep_alive = status, self._parser.should_keep_alive()
            self._has_progressed = True

    def on_body(self, body: bytes) -> None:
        self._body.append(body)
        if not _PINGS.fullmatch(body):
            self._has_progressed, self._silent_since = True, self._loop.time()

    def on_message_complete(self) -> None:
        self._complete = bool(self.status)


@asynccontextmanager
async def _load_tolerant_timeout(seconds: float | None) -> AsyncGenerator[None]:
    """A timeout that counts down in steps, at most one in each iteration of the event loop.

    Connecting takes a dozen iterations. In a burst of a thousand runs, those alone would exceed a plain timeout.
    """
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle | None = None

    def step(length: float, left: int) -> None:
        nonlocal timer
        if left:
            timer = loop.call_later(length, step, length, left - 1)
        else:
            deadline.reschedule(loop.time())

    async with asyncio.timeout(None) as deadline:
        if seconds is not None:
            step(seconds / _TIMEOUT_STEPS, _TIMEOUT_STEPS)
        try:
            yield
        finally:
            if timer:
                timer.cancel()


def _origin(url: httpx2.URL) -> _Origin:
    return url.scheme, url.raw_host.decode(), url.port or (443 if url.scheme == "https" else 80)


def _encode_head(method: str, target: bytes, headers: Sequence[tuple[bytes, bytes]]) -> bytes:
    lines = [b"%b %b HTTP/1.1" % (method.encode(), target)]
    for name, value in headers:
        if not _HEADER.fullmatch(line := name + b": " + value):
            raise httpx2.LocalProtocolError(f"The header {name!r} has a character that HTTP does not allow.")
        lines.append(line)
    return b"\r\n".join(lines) + b"\r\n\r\n"
