"""An httpx2 transport on the event loop's own sockets.

The stock one spends three times the CPU on each chunk. aiohttp does not, but adds 0.4 s and 11 MiB to every start.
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

import httpx2
from aiohappyeyeballs import start_connection  # pyright: ignore[reportUnknownVariableType]

from agentpool.models.wire.connection import HttpConnection, Sink

MAX_IDLE = 100
IDLE_SECONDS = 15.0
TRUSTED_SECONDS = 0.5
"""A connection that was idle for longer is checked before it is used. Many servers hang up after 2 or 5 seconds."""
_NEXT_ADDRESS_AFTER = 0.25
_TIMEOUT_STEPS = 50
_HEADER = re.compile(rb"[-!#$%&'*+.^_`|~0-9a-zA-Z]+: [^\r\n\0]*")

_Origin = tuple[str, str, int]


class HttpTransport(httpx2.AsyncBaseTransport):
    """Speaks HTTP/1.1, with or without TLS, directly or through an `http://` proxy."""

    def __init__(self, proxy: httpx2.Proxy | None = None) -> None:
        self._proxy = proxy
        credentials = proxy and proxy.raw_auth
        self._proxy_headers = (
            [(b"Proxy-Authorization", b"Basic " + b64encode(b":".join(credentials)))] if credentials else []
        )
        self._idle: defaultdict[_Origin, deque[tuple[HttpConnection, float]]] = defaultdict(deque)
        self._busy: set[HttpConnection] = set()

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
        message = _head(request.method, target, headers) + body

        origin = _origin(url)
        connection = self._reuse(origin) or await self._connect(origin, timeouts.get("connect"))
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
        await asyncio.sleep(0)  # the loop closes the sockets in its next turn

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        """Trusts the system's authorities, or those of SSL_CERT_FILE or SSL_CERT_DIR."""
        context = httpx2.create_ssl_context()
        context.set_alpn_protocols(["http/1.1"])
        return context

    def _reuse(self, origin: _Origin) -> HttpConnection | None:
        idle = self._idle[origin]
        while idle:
            connection, since = idle.pop()
            unused = time.monotonic() - since
            if connection.reusable and unused < IDLE_SECONDS and (unused < TRUSTED_SECONDS or connection.is_silent()):
                return connection
            connection.close()
        return None

    def _release(self, origin: _Origin, connection: HttpConnection) -> None:
        self._busy.discard(connection)
        if not connection.reusable:
            connection.close()
            return
        idle, now = self._idle[origin], time.monotonic()
        idle.append((connection, now))
        while len(idle) > MAX_IDLE or now - idle[0][1] > IDLE_SECONDS:
            idle.popleft()[0].close()

    async def _connect(self, origin: _Origin, patience: float | None) -> HttpConnection:
        _, host, port = _origin(self._proxy.url) if self._proxy else origin
        loop = asyncio.get_running_loop()
        try:
            async with _timeout_while_free(patience):
                addresses = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
                sock = await start_connection(addresses, happy_eyeballs_delay=_NEXT_ADDRESS_AFTER)
                _, connection = await loop.create_connection(partial(HttpConnection, sock), sock=sock)
                if origin[0] == "https":
                    await self._secure(connection, *origin[1:])
                return connection
        except TimeoutError as error:
            raise httpx2.ConnectTimeout(f"{host} did not accept a connection in time.") from error
        except OSError as error:
            raise httpx2.ConnectError(str(error)) from error

    async def _secure(self, connection: HttpConnection, host: str, port: int) -> None:
        try:
            if self._proxy:
                address = (f"[{host}]:{port}" if ":" in host else f"{host}:{port}").encode()
                await connection.request(_head("CONNECT", address, [(b"Host", address), *self._proxy_headers]), None)
                if connection.status >= 300:
                    raise httpx2.ProxyError(f"The proxy answered HTTP {connection.status}.")
            loop = asyncio.get_running_loop()
            secured = await loop.start_tls(connection.transport, connection, self._tls, server_hostname=host)
            connection.transport = cast(asyncio.Transport, secured)
        except BaseException:
            connection.close()
            raise


@asynccontextmanager
async def _timeout_while_free(seconds: float | None) -> AsyncGenerator[None]:
    """A timeout that passes in steps, one at most to a turn of the event loop.

    A connection takes a dozen turns, and in a burst of a thousand runs they outlast any timeout through no fault of
    the server's.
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


class ResponseBody(httpx2.AsyncByteStream):
    def __init__(self, connection: HttpConnection, patience: float | None, release: Callable[[], None]) -> None:
        self._connection: HttpConnection | None = connection
        self._patience = patience
        self._release = release

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        pieces: list[bytes] = []
        if await self.pour(lambda piece: pieces.append(piece) is None):
            return pieces[0]
        raise StopAsyncIteration

    async def pour(self, sink: Sink) -> bool:
        """See `HttpConnection.pour`."""
        if self._connection is None:
            raise httpx2.StreamClosed
        return await self._connection.pour(sink, self._patience)

    async def aclose(self) -> None:
        if self._connection:
            self._connection = None
            self._release()


def _origin(url: httpx2.URL) -> _Origin:
    return url.scheme, url.raw_host.decode(), url.port or (443 if url.scheme == "https" else 80)


def _head(method: str, target: bytes, headers: Sequence[tuple[bytes, bytes]]) -> bytes:
    lines = [b"%b %b HTTP/1.1" % (method.encode(), target)]
    for name, value in headers:
        if not _HEADER.fullmatch(line := name + b": " + value):
            raise httpx2.LocalProtocolError(f"The header {name!r} has a character that HTTP does not allow.")
        lines.append(line)
    return b"\r\n".join(lines) + b"\r\n\r\n"
