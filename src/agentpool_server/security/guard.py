"""Decides whether a request may come in, and as whom.

Ends a stream or a WebSocket whose credential has expired, or no longer names the same caller.
"""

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
from agentpool.requests import Caller
from agentpool_server.security.addresses import host_name, is_loopback, parse_address
from agentpool_server.security.authentication import Authenticator, Unauthenticated, credentials_in, settle_subprotocol
from agentpool_server.security.request_limits import RequestLimits

POLL_INTERVAL = 0.5
"""Seconds between two looks at a silent connection."""

REASON = "The credential has expired, or has been revoked or changed."
_CLOSING = {"code": status.WS_1008_POLICY_VIOLATION, "reason": REASON}


class CredentialRecheck:
    """Stands between a connection and its route. A response that is sent in one piece passes unchecked.

    A route that streams may put a function under `agentpool.cut` in the scope. Given the reason, it returns the
    protocol's error frame, which is then the last thing sent.
    """

    def __init__(self, identity: Authenticator, connection: HTTPConnection, receive: Receive, send: Send) -> None:
        self._identity = identity
        self._connection = connection
        self._credentials = credentials_in(connection)  # now, before the guard hides a WebSocket's
        self._receive = receive
        self._send = send
        self._checked = identity.config
        self._began = time.time()
        self._check_at = math.inf
        self._ended = False
        self._watching: asyncio.Task[None] | None = None

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "websocket.receive" and not await self._holds():
            return {"type": "websocket.disconnect", **_CLOSING}
        return message

    async def send(self, message: Message) -> None:
        kind = message["type"]
        is_piece = kind == "http.response.body" and (message.get("more_body") or self._watching)
        if is_piece:
            self._watch()
        if not (await self._holds() if is_piece or kind == "websocket.send" else not self._ended):
            return
        self._ended = kind == "websocket.close" or (kind == "http.response.body" and not message.get("more_body"))
        await self._send(message)
        if kind == "websocket.accept" or (kind == "http.response.start" and _is_event_stream(message)):
            self._watch()

    def close(self) -> None:
        if self._watching:
            self._watching.cancel()

    def _watch(self) -> None:
        if self._watching is None:
            self._check_at = self._identity.next_check(self._credentials, self._began)
            self._watching = asyncio.create_task(self._poll())

    async def _poll(self) -> None:
        with suppress(OSError, RuntimeError):  # what ASGI servers raise for a connection that has just closed
            while True:
                await asyncio.sleep(POLL_INTERVAL)
                if not await self._holds():
                    return

    async def _holds(self) -> bool:
        config, now = self._identity.config, time.time()
        if not self._ended and (config is not self._checked or now >= self._check_at):
            if await self._is_the_same_caller():
                self._checked, self._check_at = config, self._identity.next_check(self._credentials, now)
            else:
                await self._end()
        return not self._ended

    async def _is_the_same_caller(self) -> bool:
        try:
            bearer = await self._identity.bearer_of(self._credentials, self._connection)
        except (Unavailable, Unauthenticated):
            return False
        return bearer == self._connection.scope.get("agentpool.caller")

    async def _end(self) -> None:
        """To the route, the client then has left."""
        if self._ended:
            return None
        self._ended = True
        if self._connection.scope["type"] == "websocket":
            return await self._send({"type": "websocket.close", **_CLOSING})
        cut: Callable[[str], bytes] | None = self._connection.scope.get("agentpool.cut")
        return await self._send({"type": "http.response.body", "body": cut(REASON) if cut else b""})


def _is_event_stream(start: Message) -> bool:
    headers = start.get("headers", ())
    return any(name == b"content-type" and value.startswith(b"text/event-stream") for name, value in headers)


PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")


@dataclass(frozen=True, slots=True, kw_only=True)
class LocalAdminPolicy:
    """Which callers on loopback are admins of a daemon without `server.auth`. By default, none."""

    key: str | None = None
    """Those that send this."""
    everyone: bool = False

    def admits(self, connection: HTTPConnection) -> bool:
        if self.everyone or self.key is None:
            return self.everyone
        return any(hmac.compare_digest(self.key.encode(), sent.encode()) for sent in credentials_in(connection))


class AccessGuard:
    """Keeps web pages from driving the daemon, names the caller, and bounds what it sends."""

    def __init__(
        self,
        app: ASGIApp,
        *,
        config: ServerConfig,
        identity: Authenticator,
        open_routes: Sequence[BaseRoute],
        local_caller: Caller,
        local_admins: LocalAdminPolicy,
        allow_anonymous: bool,
        refuse: Callable[[Scope, Exception], Response],
    ) -> None:
        self._app = app
        self._identity = identity
        self._open_routes = open_routes
        self._local_admin = local_caller
        self._local_caller = replace(local_caller, roles=config.local_user.roles)
        self._local_admins = local_admins
        self._allow_anonymous = allow_anonymous
        self._refuse = refuse
        self._bounds = RequestLimits(config)
        public = urlsplit(config.public_url or "")
        self._names = {"localhost", public.hostname, *map(host_name, config.allowed_hosts)} - {None, ""}
        listed = [origin.lower().rstrip("/") for origin in config.cors_origins]
        self._origins = {f"{public.scheme}://{public.netloc}".lower(), *listed}
        # Around the check of credentials: a preflight has none, and a page must be able to read a refusal.
        self._next: ASGIApp = _with_cors(self._admit, listed) if listed else self._admit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        try:
            self._check_site(Headers(scope=scope))
        except Forbidden as error:
            return await self._turn_away(error, scope, receive, send)
        return await self._next(scope, receive, send)

    def _check_site(self, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        name = host_name(host)
        # A page can point a name of its own at this machine, but it cannot be served from our address.
        if name not in self._names and parse_address(name) is None:
            raise Forbidden(f"The host {host!r} is not allowed. Add it to `server.allowed_hosts`.")
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}", *self._origins):
            raise Forbidden(f"Pages from {origin!r} may not call this server. Add it to `server.cors_origins`.")

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = HTTPConnection(scope)
        lease = CredentialRecheck(self._identity, connection, receive, send)
        try:
            if self._identity.config is None:
                scope["agentpool.caller"] = self._by_address(connection)
            elif not any(route.matches(scope)[0] is Match.FULL for route in self._open_routes):
                scope["agentpool.caller"] = await self._identity.caller_of(connection)
            else:
                scope["agentpool.identify"] = self._identity.caller_of
            self._bounds.check_announced(connection.headers)
        except (AgentPoolError, HTTPException) as error:
            return await self._turn_away(error, scope, receive, send)
        if "agentpool.caller" in scope:
            receive, send = lease.receive, lease.send
        with closing(lease):
            if scope["type"] == "websocket":
                return await self._app(scope, *self._bounds.on_socket(receive, settle_subprotocol(scope, send)))
            return await self._app(scope, self._bounds.on_body(receive), send)

    def _by_address(self, connection: HTTPConnection) -> Caller:
        headers = connection.headers
        peer = parse_address(connection.client.host) if connection.client else None
        nearby = peer is None or peer.is_loopback  # a Unix socket has no address
        proxied = not is_loopback(host_name(headers.get("host", ""))) or any(h in headers for h in PROXY_HEADERS)
        proxied = proxied or connection.scope.get("http_version") == "1.0"  # as nginx sends by default
        if nearby and not proxied:  # or through a proxy that leaves no trace, so this alone makes no admin
            return self._local_admin if self._local_admins.admits(connection) else self._local_caller
        if not nearby and not self._allow_anonymous:
            raise Forbidden("This server answers only its own machine.")
        return Caller("anonymous", self._local_caller.workspace)

    async def _turn_away(self, error: Exception, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket" and "websocket.http.response" not in scope.get("extensions", {}):
            return await send({"type": "websocket.close", "code": 1008})  # the client sees 403
        return await self._refuse(scope, error)(scope, receive, send)


def _with_cors(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    every = ["*"]
    return CORSMiddleware(app, origins, every, every, allow_private_network=True, expose_headers=every)
