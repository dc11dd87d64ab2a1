"""Decides whether a request may come in, and as whom."""

from __future__ import annotations

import hmac
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send

from agentpool.errors import AgentPoolError, Forbidden
from agentpool.manifest import ServerConfig
from agentpool.requests import Caller
from agentpool_server.security.addresses import host_name, is_loopback, parse_address
from agentpool_server.security.bounds import RequestLimits
from agentpool_server.security.credentials import credentials_in, settle_subprotocol
from agentpool_server.security.identity import Authenticator
from agentpool_server.security.leases import CredentialRecheck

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
