"""Bounds on HTTP connections: how many are open, and how long a client may take to send a request or read a reply."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

logger = logging.getLogger(__name__)

MAX_HEAD_BYTES = 128 * 2**10
SLOWEST_UPLOAD = 8 * 2**10
"""Bytes a second. Each piece of a body extends the request's deadline by the time that it takes at this rate."""
SEND_TIMEOUT = 600
"""Seconds that a client may read nothing of a response."""
EVICT_AFTER = 1
"""Seconds. At the limit, a connection that has kept the server waiting this long is closed to make room."""
CHECK_INTERVAL = 0.5
WARN_INTERVAL = 60

_PROBES = ("/health", "/readiness")


class ConnectionLimits:
    """The state that a server's connections share. One periodic check replaces a timer for each request."""

    def __init__(self, request_timeout: float, max_connections: int, max_sockets: int) -> None:
        self.request_timeout = request_timeout
        self.max_connections = max_connections
        self.max_sockets = max_sockets
        """Connections beyond `max_connections` wait for their 503, but above this they would take the runs' files."""
        self.excess: dict[LimitedHttpProtocol, None] = {}
        """The connections that came when there was no room. Oldest first."""
        self.reading: dict[LimitedHttpProtocol, float] = {}
        """The connections that wait for their client to send, with the time that they began to. Oldest first."""
        self.writing: dict[LimitedHttpProtocol, float] = {}
        """The same for those that wait for their client to read."""
        self._warned_at = -math.inf

    async def enforce_deadlines(self) -> None:
        while True:
            await asyncio.sleep(CHECK_INTERVAL)
            now = time.monotonic()
            for connection in [connection for connection in self.reading if connection.deadline_to_send < now]:
                connection.time_out()
            for connection in [connection for connection, since in self.writing.items() if since + SEND_TIMEOUT < now]:
                connection.abort()

    def make_room(self) -> bool:
        """Close the connection that has waited longest for a request. Returns False if there is none to close."""
        now = time.monotonic()
        if now - self._warned_at > WARN_INTERVAL:
            self._warned_at = now
            advice = "To serve more, raise server.max_connections or the hard limit on open files."
            logger.warning("All %d connections are in use. %s", self.max_connections, advice)
        oldest = next(iter(self.reading), None)
        if oldest is None or now - self.reading[oldest] < EVICT_AFTER:
            return False
        oldest.abort()
        return True


class LimitedHttpProtocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol, which by itself waits without end for a request and accepts headers of any size."""

    def __init__(self, *args: Any, limits: ConnectionLimits, **options: Any) -> None:
        super().__init__(*args, **options)
        self.deadline_to_send = math.inf
        self._limits = limits
        self._head_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        super().connection_made(transport)
        limits = self._limits
        if not self._is_full() or limits.make_room():
            self._wait_for_client(limits.request_timeout)
            return
        self._wait_for_client(2 * EVICT_AFTER)
        limits.excess[self] = None
        if len(self.connections) > limits.max_sockets:
            next(iter(limits.excess)).abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        super().connection_lost(exc)

    def handle_websocket_upgrade(self) -> None:
        is_refused = self._is_refused()
        self._forget()
        if is_refused:
            self._refuse_as_full()
        else:
            super().handle_websocket_upgrade()

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        if self.deadline_to_send == math.inf:  # this ends uvicorn's keep-alive timeout, even if it is a blank line
            self._wait_for_client(self._limits.request_timeout)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refuse(431, f"The request's headers are over {MAX_HEAD_BYTES >> 10} KiB.")

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self.deadline_to_send += len(body) / SLOWEST_UPLOAD
        super().on_body(body)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self._is_responding():
            self._limits.reading.pop(self, None)
            self.deadline_to_send = math.inf

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not (self._is_responding() or self.transport.is_closing()):
            self._wait_for_client(self.timeout_keep_alive if self.cycle.more_body else math.inf)

    def pause_writing(self) -> None:
        self._limits.writing[self] = time.monotonic()
        super().pause_writing()

    def resume_writing(self) -> None:
        self._limits.writing.pop(self, None)
        super().resume_writing()

    def time_out(self) -> None:
        if self.flow.read_paused or (self._is_responding() and not self.cycle.more_body):  # the server is the slow one
            self._wait_for_client(self._limits.request_timeout)
        else:
            self._refuse(408, "The request did not arrive in the time that server.request_timeout allows.")

    def abort(self) -> None:
        self._forget()
        self.connections.discard(self)
        self.transport.abort()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        is_refused = self._is_refused()
        self._limits.excess.pop(self, None)
        if is_refused:
            cycle.keep_alive = False
            if cycle.scope["path"] not in _PROBES:
                return self._refuse_as_full()
        return super()._start_asgi_task(cycle, app)

    def _is_refused(self) -> bool:
        return self in self._limits.excess and self._is_full()

    def _is_full(self) -> bool:
        return len(self.connections) > self._limits.max_connections

    def _is_responding(self) -> bool:
        return bool(self.cycle and not self.cycle.response_complete)

    def _wait_for_client(self, seconds: float) -> None:
        self._limits.reading.pop(self, None)
        self._limits.reading[self] = now = time.monotonic()
        self.deadline_to_send = now + seconds

    def _forget(self) -> None:
        self._limits.reading.pop(self, None)
        self._limits.writing.pop(self, None)
        self._limits.excess.pop(self, None)

    def _refuse_as_full(self) -> None:
        self._refuse(503, "The server has too many connections. Try again soon.", b"retry-after: 5\r\n")

    def _refuse(self, status: int, message: str, headers: bytes = b"") -> None:
        """Answer without the app, unless it has begun to answer, and close the connection."""
        if not (self.transport.is_closing() or (self._is_responding() and self.cycle.response_started)):
            headers += b"content-type: text/plain\r\ncontent-length: %d\r\nconnection: close\r\n" % len(message)
            self.transport.write(b"%b%b\r\n%b" % (STATUS_LINE[status], headers, message.encode()))
        if self._is_responding():
            self.cycle.disconnected = True
        self._limits.reading.pop(self, None)
        self.transport.close()
