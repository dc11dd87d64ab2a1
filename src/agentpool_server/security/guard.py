"""The middleware that admits or rejects each request, and rechecks credentials on long-lived connections."""

from __future__ import annotations

import asyncio
import hmac
import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from starlette import status
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from agentpool.errors import AgentPoolError, Forbidden, Unavailable
from agentpool.manifest import ServerConfig
from agentpool.requests import ANONYMOUS, Caller
from agentpool_server.security.authentication import (
    Authenticator,
    Unauthenticated,
    accept_bearer_subprotocol,
    credentials_in,
)
from agentpool_server.security.local_access import host_name, is_loopback, parse_address
from agentpool_server.security.request_limits import RequestLimits
from agentpool_server.shared.web import END_USER_HEADER, caller_of

PROXY_HEADERS = {b"forwarded", b"via", b"x-forwarded-for", b"x-forwarded-host", b"x-forwarded-proto", b"x-real-ip"}

POLL_INTERVAL = 0.5
"""Seconds between checks of an idle stream or WebSocket."""

ACCESS_LOST = "The credential has expired, or has been revoked or changed."
_CLOSE_FIELDS = {"code": status.WS_1008_POLICY_VIOLATION, "reason": ACCESS_LOST}


@dataclass(frozen=True, slots=True, kw_only=True)
class LocalAdminPolicy:
    """Decides which loopback callers of a daemon without `server.auth` are admins, with the local user's roles."""

    key: str | None = None
    """Callers that send this key are admins."""
    everyone: bool = False

    def is_admin(self, connection: HTTPConnection) -> bool:
        if self.everyone or self.key is None:
            return self.everyone
        return any(hmac.compare_digest(self.key.encode(), sent.encode()) for sent in credentials_in(connection))


class AccessGuard:
    """ASGI middleware that blocks cross-site requests, authenticates the caller and applies the request limits."""

    def __init__(
        self,
        app: ASGIApp,
        *,
        config: ServerConfig,
        authenticator: Authenticator,
        open_routes: Sequence[BaseRoute],
        local_caller: Caller,
        local_admins: LocalAdminPolicy,
        allow_anonymous: bool,
        error_response: Callable[[Scope, Exception], Response],
    ) -> None:
        self._app = app
        self._authenticator = authenticator
        self._open_routes = open_routes
        self._local_admin = local_caller
        # A tunnel's callers look local, so a caller without the key gets no role but `basic`, which only takes away.
        self._keyless_caller = replace(local_caller, roles=("basic",) if "basic" in local_caller.roles else ())
        self._local_admins = local_admins
        self._allow_anonymous = allow_anonymous
        self._error_response = error_response
        self._limits = RequestLimits(config)
        self._poller = _RecheckPoller()
        public = urlsplit(config.public_url or "")
        self._hosts = {"localhost", public.hostname, *map(host_name, config.allowed_hosts)} - {None, ""}
        listed = [origin.lower().rstrip("/") for origin in config.cors_origins]
        self._origins = {f"{public.scheme}://{public.netloc}".lower(), *listed}
        # CORS wraps authentication: a preflight has no credential, and a page must be able to read a 401.
        self._next: ASGIApp = self._admit
        if listed:
            every = ["*"]
            self._next = CORSMiddleware(
                self._admit, listed, every, every, allow_private_network=True, expose_headers=every
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        try:
            self._check_host_and_origin(Headers(scope=scope))
        except Forbidden as error:
            return await self._reject(error, scope, receive, send)
        return await self._next(scope, receive, send)

    def _check_host_and_origin(self, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        name = host_name(host)
        # DNS rebinding needs a host name, so IP addresses are always allowed.
        if name not in self._hosts and parse_address(name) is None:
            raise Forbidden(f"The host {host!r} is not allowed. Add it to `server.allowed_hosts`.")
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}", *self._origins):
            raise Forbidden(f"Pages from {origin!r} may not call this server. Add it to `server.cors_origins`.")

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = HTTPConnection(scope)
        recheck = CredentialRecheck(self._authenticator, self._poller, connection, receive, send)
        try:
            if self._authenticator.config is None:
                scope["agentpool.caller"] = self._caller_by_address(connection)
            elif not any(route.matches(scope)[0] is Match.FULL for route in self._open_routes):
                scope["agentpool.caller"] = await self._authenticator.authenticate(connection)
            else:
                scope["agentpool.identify"] = self._authenticator.authenticate
            if "agentpool.caller" in scope and END_USER_HEADER in connection.headers:
                caller_of(connection)  # so that a mistake in the header is refused before any route begins
            self._limits.check_content_length(connection.headers)
        except (AgentPoolError, HTTPException) as error:
            return await self._reject(error, scope, receive, send)
        if "agentpool.caller" in scope:
            receive, send = recheck.receive, recheck.send
        with closing(recheck):
            if scope["type"] == "websocket":
                scope, send = accept_bearer_subprotocol(scope, send)
                return await self._app(scope, *self._limits.limit_websocket(receive, send))
            with self._limits.limit_body(receive, scope.get("agentpool.caller")) as limited_receive:
                return await self._app(scope, limited_receive, send)

    def _caller_by_address(self, connection: HTTPConnection) -> Caller:
        scope = connection.scope
        peer = parse_address(connection.client.host) if connection.client else None
        is_local = peer is None or peer.is_loopback  # a Unix socket has no address
        is_proxied = (
            not is_loopback(host_name(connection.headers.get("host", "")))
            or not PROXY_HEADERS.isdisjoint(dict(scope["headers"]))
            or scope.get("http_version") == "1.0"  # nginx's default for upstreams
        )
        if is_local and not is_proxied:
            return self._local_admin if self._local_admins.is_admin(connection) else self._keyless_caller
        if not is_local and not self._allow_anonymous:
            raise Forbidden("This server answers only its own machine.")
        return Caller(ANONYMOUS, self._local_admin.workspace)

    async def _reject(self, error: Exception, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket" and "websocket.http.response" not in scope.get("extensions", {}):
            return await send(
                {"type": "websocket.close", "code": status.WS_1008_POLICY_VIOLATION}
            )  # the client sees 403
        return await self._error_response(scope, error)(scope, receive, send)


class _RecheckPoller:
    """Polls all open streams with one timer. With thousands of streams, a timer for each is costly."""

    def __init__(self) -> None:
        self.rechecks: set[CredentialRecheck] = set()
        self._is_scheduled = False

    def add(self, recheck: CredentialRecheck) -> None:
        self.rechecks.add(recheck)
        if not self._is_scheduled:
            self._schedule()

    def _schedule(self) -> None:
        self._is_scheduled = bool(self.rechecks)
        if self._is_scheduled:
            asyncio.get_running_loop().call_later(POLL_INTERVAL, self._poll)

    def _poll(self) -> None:
        self._schedule()
        for recheck in self.rechecks:
            recheck.poll()


class CredentialRecheck:
    """Wraps a connection, and closes it when its credential expires or no longer maps to the same caller.

    Only streams and WebSockets are rechecked. A streaming route may put a function in `scope["agentpool.error_frame"]`
    that takes the reason and returns the protocol's error frame, which is sent last.
    """

    def __init__(
        self,
        authenticator: Authenticator,
        poller: _RecheckPoller,
        connection: HTTPConnection,
        receive: Receive,
        send: Send,
    ) -> None:
        self._authenticator = authenticator
        self._connection = connection
        self._receive = receive
        self._send = send
        self._checked_config = authenticator.config
        self._opened_at = time.time()
        self._check_at = math.inf
        self._ended = False
        self._poller = poller
        self._is_polled = False
        self._checking: asyncio.Task[None] | None = None

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "websocket.receive" and not await self._still_authorized():
            return {"type": "websocket.disconnect", **_CLOSE_FIELDS}
        return message

    async def send(self, message: Message) -> None:
        kind = message["type"]
        is_body, has_more = kind == "http.response.body", message.get("more_body")
        if has_more and not self._is_polled:
            self._start_polling()
        is_streamed = kind == "websocket.send" or (is_body and self._is_polled)
        if self._ended or (is_streamed and self._is_due() and not await self._still_authorized()):
            return
        self._ended = kind == "websocket.close" or (is_body and not has_more)
        await self._send(message)
        if kind == "websocket.accept" or (kind == "http.response.start" and _is_event_stream(message)):
            self._start_polling()

    def close(self) -> None:
        self._poller.rechecks.discard(self)
        if self._checking:
            self._checking.cancel()

    def poll(self) -> None:
        """Covers a connection that is silent. Most never need a check, so a task is started only for one that does."""
        if self._checking is None and self._is_due():
            self._checking = asyncio.create_task(self._check())

    def _start_polling(self) -> None:
        if not self._is_polled:
            self._is_polled = True
            self._check_at = self._authenticator.next_check_time(self._connection, self._opened_at)
            self._poller.add(self)

    async def _check(self) -> None:
        with suppress(OSError, RuntimeError):  # raised by ASGI servers on a closed connection
            if await self._still_authorized():
                self._checking = None

    def _is_due(self) -> bool:
        return self._authenticator.config is not self._checked_config or time.time() >= self._check_at

    async def _still_authorized(self) -> bool:
        config, now = self._authenticator.config, time.time()
        if not self._ended and self._is_due():
            if await self._is_same_caller():
                self._checked_config = config
                self._check_at = self._authenticator.next_check_time(self._connection, now)
            else:
                await self._close_connection()
        return not self._ended

    async def _is_same_caller(self) -> bool:
        try:
            caller = await self._authenticator.identify(credentials_in(self._connection), self._connection)
        except (Unavailable, Unauthenticated):
            return False
        return caller == self._connection.scope.get("agentpool.caller")

    async def _close_connection(self) -> None:
        """Close the connection. The route sees an ordinary disconnect."""
        if self._ended:
            return None
        self._ended = True
        if self._connection.scope["type"] == "websocket":
            return await self._send({"type": "websocket.close", **_CLOSE_FIELDS})
        error_frame: Callable[[str], bytes] | None = self._connection.scope.get("agentpool.error_frame")
        return await self._send(
            {"type": "http.response.body", "body": error_frame(ACCESS_LOST) if error_frame else b""}
        )


def _is_event_stream(start: Message) -> bool:
    headers = start.get("headers", ())
    return any(name == b"content-type" and value.startswith(b"text/event-stream") for name, value in headers)
