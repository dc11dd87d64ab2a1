"""Screens the URLs that callers supply, so that they cannot reach this server's private networks (SSRF)."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address, ip_network
from urllib.request import getproxies, proxy_bypass

import httpx2

from agentpool.errors import InvalidRequest
from agentpool.messages import UNKNOWN_TYPE, File, Message, Part, ToolResult
from agentpool.network import connection_problem

TIMEOUT = 30

_NAT64 = IPv6Network("64:ff9b::/96")
_LOCAL_DOMAINS = (".localhost", ".localdomain", ".local", ".internal", ".lan", ".home.arpa")
_ssl_context = cache(httpx2.create_ssl_context)


def is_public(address: str) -> bool:
    """Whether an IP address is public, including any IPv4 address that is embedded in it."""
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):
        if ip.is_site_local:
            return False
        ip = IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour or ip
    return ip.is_global and not ip.is_multicast and not ip.is_reserved


@dataclass(frozen=True, slots=True)
class UrlScreen:
    """Checks and fetches URLs. Its errors name only the host, since the rest of a URL may be a secret."""

    allow_private: bool

    def check_link(self, url: str) -> None:
        """Check a URL that is only passed on, without a DNS lookup. Raises `InvalidRequest`."""
        parsed = _parse(url)
        if not self.allow_private and ("\\" in url or _is_local(parsed.raw_host.decode())):  # parsers differ on "\"
            raise _private_address_error(parsed)

    async def check(self, url: str) -> None:
        """Raises `InvalidRequest` unless the URL's host resolves, and only to allowed addresses."""
        try:
            await self.addresses(_parse(url))
        except httpx2.ConnectError as error:
            raise InvalidRequest(str(error)) from None

    def client(self) -> httpx2.AsyncClient:
        """A client that screens each request as it connects, and follows no redirect. It obeys the proxy variables."""
        return httpx2.AsyncClient(transport=_ScreenedTransport(self), timeout=TIMEOUT, trust_env=False)

    async def download(self, url: str, limit: int) -> tuple[bytes, str]:
        """Return a body of at most `limit` bytes, and its media type or "". Raises `InvalidRequest`."""
        target, body = _parse(url), bytearray()
        headers = {"accept-encoding": "identity"}  # a small compressed body can expand to any size
        try:
            async with (
                asyncio.timeout(TIMEOUT),
                self.client() as client,
                client.stream("GET", target, headers=headers) as response,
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
            cause = connection_problem(error) or type(error).__name__
            raise InvalidRequest(f"The file at {target.host} could not be fetched ({cause}).") from None
        return bytes(body), response.headers.get("content-type", "").partition(";")[0].strip()

    async def addresses(self, url: httpx2.URL) -> list[str]:
        """Resolve a URL's host. Raises `InvalidRequest` if any of its addresses is forbidden."""
        try:
            infos = await asyncio.get_running_loop().getaddrinfo(url.raw_host.decode(), None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise httpx2.ConnectError(f"The host {url.host} was not found.") from None
        addresses = list(dict.fromkeys(str(info[4][0]) for info in infos))
        if not self.allow_private and not all(map(is_public, addresses)):
            raise _private_address_error(url)
        return addresses


async def screen_files(
    messages: Sequence[Message], new_count: int, screen: UrlScreen, max_bytes: int
) -> tuple[Message, ...]:
    """Check every link to a file, and fetch the documents and recordings that the last `new_count` messages link to.

    Few providers accept those as links. A file of unknown type is fetched too, and gets the type that it is served as.
    `max_bytes` limits their total size. Raises `InvalidRequest`.
    """
    for message in messages:
        for file in message.all_files:
            if file.url is not None:
                screen.check_link(file.url)
    old_count, fetcher = len(messages) - new_count, _FileFetcher(screen, max_bytes)
    return (*messages[:old_count], *[await fetcher.message(message) for message in messages[old_count:]])


@dataclass(slots=True)
class _FileFetcher:
    screen: UrlScreen
    max_bytes: int

    async def message(self, message: Message) -> Message:
        return replace(message, parts=tuple([await self._part(part) for part in message.parts]))

    async def _part(self, part: Part) -> Part:
        if isinstance(part, ToolResult):
            return replace(part, files=tuple([await self._file(file) for file in part.files]))
        return await self._file(part) if isinstance(part, File) else part

    async def _file(self, file: File) -> File:
        if file.url is None or file.data is not None or file.media_type.startswith(("image/", "video/")):
            return file
        data, served_as = await self.screen.download(file.url, self.max_bytes)
        self.max_bytes -= len(data)
        known = file.media_type != UNKNOWN_TYPE or not served_as
        return replace(file, data=data, media_type=file.media_type if known else served_as)


class _ScreenedTransport(httpx2.AsyncHTTPTransport):
    """Connects to the exact address that was screened, as a second DNS lookup could return another."""

    def __init__(self, screen: UrlScreen) -> None:
        # Connections are pooled by address, so a reused connection could serve a name that its certificate lacks.
        super().__init__(verify=_ssl_context(), limits=httpx2.Limits(max_keepalive_connections=0))
        self._screen = screen
        self._proxied: dict[str, httpx2.AsyncHTTPTransport] = {}

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if proxy := _proxy_for(request.url):
            return await self._send_through_proxy(proxy, request)
        *others, last = await self._screen.addresses(request.url)
        for address in others:
            try:
                return await super().handle_async_request(_pinned(request, address))
            except (httpx2.ConnectError, httpx2.ConnectTimeout):
                continue
        return await super().handle_async_request(_pinned(request, last))

    async def aclose(self) -> None:
        for transport in self._proxied.values():
            await transport.aclose()
        await super().aclose()

    async def _send_through_proxy(self, proxy: str, request: httpx2.Request) -> httpx2.Response:
        if not self._screen.allow_private:
            addresses = await self._screen.addresses(request.url)
            # The proxy resolves the name again. With TLS, the certificate proves that it reached the same host.
            if request.url.scheme == "http":
                request = _pinned(request, addresses[0])
        if proxy not in self._proxied:
            try:
                self._proxied[proxy] = httpx2.AsyncHTTPTransport(verify=_ssl_context(), proxy=proxy)
            except (ValueError, httpx2.InvalidURL):
                raise httpx2.ProxyError("The proxy's URL is not valid.") from None
        return await self._proxied[proxy].handle_async_request(request)


def _proxy_for(url: httpx2.URL) -> str | None:
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(url.netloc.decode()):
        return None
    for exempt in proxies.get("no", "").split(","):
        with suppress(ValueError):  # urllib knows no address ranges
            if ip_address(url.host) in ip_network(exempt.strip(), strict=False):
                return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_local(host: str) -> bool:
    """Whether a host is a private address in any notation, or a name that resolves only on a private network."""
    host = host.lower().rstrip(".")
    with suppress(OSError):
        host = socket.inet_ntoa(socket.inet_aton(host))
    try:
        return not is_public(host)
    except ValueError:
        return "." not in host or "%" in host or host.endswith(_LOCAL_DOMAINS)


def _private_address_error(url: httpx2.URL) -> InvalidRequest:
    return InvalidRequest(f"{url.host} is not a public address, and `server.allow_private_urls` is off.")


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
