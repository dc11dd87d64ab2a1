"""The HTTP client that the OpenAI and Anthropic SDKs are given."""

from __future__ import annotations

from typing import Any

import httpx2
from pydantic_ai._http import ConnectPoolTimeoutCap
from pydantic_ai.models import DEFAULT_HTTP_TIMEOUT, get_user_agent

from agentpool.models.wire.tap import TappedStream, current_tap
from agentpool.models.wire.transport import HttpTransport
from agentpool.models.wire.whole_replies import EventsOnlyStream, asks_for_stream

CONNECT_TIMEOUT = 5


def http_client() -> httpx2.AsyncClient:
    """A client with the timeouts and the user agent of the one that pydantic-ai would make."""
    return _Client(
        timeout=httpx2.Timeout(DEFAULT_HTTP_TIMEOUT, connect=CONNECT_TIMEOUT),
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=100),
        headers={"User-Agent": get_user_agent()},
        event_hooks={"request": [ConnectPoolTimeoutCap(connect=CONNECT_TIMEOUT, pool=DEFAULT_HTTP_TIMEOUT)]},
    )


class _Client(httpx2.AsyncClient):
    """Makes its own transports, because httpx2 ignores HTTPS_PROXY and NO_PROXY when it is handed one."""

    def _init_transport(self, *args: Any, **options: Any) -> httpx2.AsyncBaseTransport:
        return _Tapping(HttpTransport())

    def _init_proxy_transport(self, proxy: httpx2.Proxy, *args: Any, **options: Any) -> httpx2.AsyncBaseTransport:
        if proxy.url.scheme == "http":
            return _Tapping(HttpTransport(proxy))
        return _Tapping(super()._init_proxy_transport(proxy, *args, **options))


class _Tapping(httpx2.AsyncBaseTransport):
    def __init__(self, transport: httpx2.AsyncBaseTransport) -> None:
        self._transport = transport

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        response = await self._transport.handle_async_request(request)
        tap = current_tap.get()
        if tap and response.headers.get("content-type", "").startswith("text/event-stream"):
            stream = TappedStream(response, tap)
        elif response.status_code == 200 and asks_for_stream(request):
            stream = EventsOnlyStream(response)
        else:
            return response
        headers = [pair for pair in response.headers.raw if pair[0].lower() != b"content-encoding"]
        return httpx2.Response(response.status_code, headers=headers, stream=stream, extensions=response.extensions)

    async def aclose(self) -> None:
        await self._transport.aclose()
