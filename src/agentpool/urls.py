"""URLs that callers supply. They must not become a way into the networks that only this server can reach."""

from __future__ import annotations

import asyncio
import socket
from dataclasses import dataclass
from functools import cache
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address

import httpx2

from agentpool.errors import InvalidRequest

TIMEOUT = 30

_NAT64 = IPv6Network("64:ff9b::/96")
_tls = cache(httpx2.create_ssl_context)


def is_public(address: str) -> bool:
    """Whether an IP address is one of the internet's, and so is any IPv4 address that it stands for."""
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):
        if ip.is_site_local:
            return False
        ip = IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour or ip
    return ip.is_global and not ip.is_multicast and not ip.is_reserved


@dataclass(frozen=True, slots=True)
class UrlScreen:
    """Its errors name at most the host, since the rest of a URL may be a secret."""

    allow_private: bool

    async def check(self, url: str) -> None:
        """Raises `InvalidRequest`, with the reason, unless a request to this URL would be made now."""
        try:
            await self.addresses(_parse(url))
        except httpx2.ConnectError as error:
            raise InvalidRequest(str(error)) from None

    def client(self) -> httpx2.AsyncClient:
        """A client that screens each request as it connects, and follows no redirect and no proxy."""
        return httpx2.AsyncClient(transport=_ScreenedTransport(self), timeout=TIMEOUT, trust_env=False)

    async def download(self, url: str, limit: int) -> tuple[bytes, str]:
        """Return at most `limit` bytes, and their media type if it is given. Raises `InvalidRequest`."""
        target, body = _parse(url), bytearray()
        unpacked = {"accept-encoding": "identity"}  # a small packed body can unpack to any size
        try:
            async with (
                asyncio.timeout(TIMEOUT),
                self.client() as client,
                client.stream("GET", target, headers=unpacked) as response,
            ):
                if not response.is_success:
                    raise InvalidRequest(f"{target.host} answered {response.status_code} instead of giving the file.")
                if response.headers.get("content-encoding", "identity") != "identity":
                    raise InvalidRequest(f"{target.host} sent the file compressed, though it was asked not to.")
                async for chunk in response.aiter_raw():
                    body += chunk
                    if len(body) > limit:
                        raise InvalidRequest(f"The file at {target.host} is over the limit of {limit} bytes.")
        except (httpx2.HTTPError, TimeoutError) as error:
            raise InvalidRequest(f"The file at {target.host} could not be fetched ({type(error).__name__}).") from None
        return bytes(body), response.headers.get("content-type", "").partition(";")[0].strip()

    async def addresses(self, url: httpx2.URL) -> list[str]:
        """Where a URL's host is now. Raises `InvalidRequest` if any of that is forbidden."""
        try:
            found = await asyncio.get_running_loop().getaddrinfo(url.raw_host.decode(), None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise httpx2.ConnectError(f"The host {url.host} was not found.") from None
        addresses = list(dict.fromkeys(str(info[4][0]) for info in found))
        if not self.allow_private and not all(map(is_public, addresses)):
            raise InvalidRequest(f"{url.host} is not a public address, and `server.allow_private_urls` is off.")
        return addresses


class _ScreenedTransport(httpx2.AsyncHTTPTransport):
    """Connects to the very address that was screened: a second look-up of the name could give another."""

    def __init__(self, screen: UrlScreen) -> None:
        # Connections are pooled by address, so one that is kept could serve a name that its certificate lacks.
        super().__init__(verify=_tls(), limits=httpx2.Limits(max_keepalive_connections=0))
        self._screen = screen

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        *others, last = await self._screen.addresses(request.url)
        for address in others:
            try:
                return await super().handle_async_request(_pinned(request, address))
            except (httpx2.ConnectError, httpx2.ConnectTimeout):
                continue
        return await super().handle_async_request(_pinned(request, last))


def _pinned(request: httpx2.Request, address: str) -> httpx2.Request:
    url = request.url.copy_with(host=address)
    extensions = {**request.extensions, "sni_hostname": request.url.raw_host.decode()}
    return httpx2.Request(request.method, url, headers=request.headers, stream=request.stream, extensions=extensions)


def _parse(url: str) -> httpx2.URL:
    try:
        parsed = httpx2.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host and 0 <= (parsed.port or 0) < 2**16:
            return parsed
    except (httpx2.InvalidURL, ValueError):
        pass
    raise InvalidRequest("A URL must be a valid one that starts with http:// or https://.")
