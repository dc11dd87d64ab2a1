"""Decides whether a request may come in, and as whom."""

from __future__ import annotations

import ipaddress
from collections.abc import Callable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from agentpool.manifest import ServerConfig
from agentpool.requests import Caller

PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")


def is_loopback(host: str) -> bool:
    address = _address(host)
    return host.lower() == "localhost" if address is None else address.is_loopback


class Guard:
    """Keeps web pages from driving the daemon, names the caller, and bounds the body."""

    def __init__(
        self,
        app: ASGIApp,
        *,
        config: ServerConfig,
        local_caller: Caller,
        allow_anonymous: bool,
        refuse: Callable[[Scope, int, str], Response],
    ) -> None:
        self._app = app
        self._local_caller = local_caller
        self._allow_anonymous = allow_anonymous
        self._refuse = refuse
        self._limit = int(config.max_body_size)
        self._too_large = f"The request's body is over the limit of {self._limit} bytes."
        public = urlsplit(config.public_url or "")
        self._public_origin = f"{public.scheme}://{public.netloc}".lower()
        self._names = {"localhost", public.hostname, *map(_host_name, config.allowed_hosts)} - {None, ""}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        try:
            scope["agentpool.caller"] = self._admit(scope, headers)
        except HTTPException as refusal:
            if scope["type"] == "websocket":
                return await send({"type": "websocket.close", "code": 1008})  # the client sees 403
            return await self._refuse(scope, refusal.status_code, refusal.detail)(scope, receive, send)
        return await self._app(scope, self._bounded(receive), send)

    def _admit(self, scope: Scope, headers: Headers) -> Caller:
        host = headers.get("host", "").lower()
        name = _host_name(host)
        # A page can point a name of its own at this machine, but it cannot be served from our address.
        if name not in self._names and _address(name) is None:
            raise HTTPException(403, f"The host {host!r} is not allowed. Add it to `server.allowed_hosts`.")
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}", self._public_origin):
            raise HTTPException(403, f"Pages from {origin!r} may not call this server.")
        length = headers.get("content-length", "")
        if length.isdecimal() and (len(length) > 18 or int(length) > self._limit):
            raise HTTPException(413, self._too_large)
        peer = _address(scope["client"][0]) if scope.get("client") else None
        nearby = peer is None or peer.is_loopback  # a Unix socket has no address
        if nearby and is_loopback(name) and not any(header in headers for header in PROXY_HEADERS):
            return self._local_caller
        if not nearby and not self._allow_anonymous:
            raise HTTPException(403, "This server answers only its own machine.")
        return Caller("anonymous", self._local_caller.workspace)

    def _bounded(self, receive: Receive) -> Receive:
        received = 0

        async def counting() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self._limit:
                raise HTTPException(413, self._too_large)
            return message

        return counting


def _host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
