"""Sets up the clients of the OpenAI and Anthropic SDKs, on an HTTP client with our transport and stream tap."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import httpx2
from pydantic_ai._http import ConnectPoolTimeoutCap
from pydantic_ai.models import DEFAULT_HTTP_TIMEOUT, Model, get_user_agent
from pydantic_ai.providers import Provider

from agentpool.models.lowlevel.json_replies import EventsOnlyStream, requests_stream
from agentpool.models.lowlevel.stream_tap import TappedStream, current_tap
from agentpool.models.lowlevel.transport import HttpTransport
from agentpool.models.settings import inherits_from, openai_api
from agentpool.network import normalize_network_environment
from agentpool.response_limits import is_event_stream, limit_response

CONNECT_TIMEOUT = 5
_OPENAI_HOSTS = ("api.openai.com", ".azure.com")


def build_provider(provider_class: Any, arguments: dict[str, Any]) -> Provider[Any]:
    """Create a provider. One on OpenAI's or Anthropic's SDK gets our HTTP client, which it closes and recreates."""
    return _build(provider_class, partial(provider_class, **arguments))


def build_gateway_provider(provider_class: Any, name: str) -> Provider[Any]:
    """Like `build_provider`, for the provider of this name behind Pydantic's gateway."""
    from pydantic_ai.providers.gateway import gateway_provider  # pyright: ignore[reportUnknownVariableType]

    return _build(provider_class, partial(gateway_provider, name))


def _build(provider_class: Any, create: Callable[..., Any]) -> Provider[Any]:
    normalize_network_environment()
    on_known_sdk = inherits_from(provider_class, "_OpenAISDKProvider", "AnthropicProvider")
    if not on_known_sdk or "http_client" not in inspect.signature(provider_class).parameters:
        return _limit_responses(create())
    client = http_client()
    provider, hooks = create(http_client=client), client.event_hooks

    def recreate_client() -> httpx2.AsyncClient:
        new = http_client()
        new.event_hooks = hooks  # the gateway has added one
        return new

    provider._own_http_client, provider._http_client_factory = client, recreate_client
    return provider


def _limit_responses(provider: Any) -> Provider[Any]:
    """Bound the responses of a provider that makes its own HTTP clients. Bedrock and xAI use no such client."""

    def limited(client: Any) -> Any:
        if limit_response not in (hooks := client.event_hooks["response"]):
            hooks.insert(0, limit_response)  # another hook may read the body
        return client

    def limited_inference(client: Any) -> Any:
        async def get_limited(get: Any = client._get_async_client) -> Any:
            return limited(await get())

        client._get_async_client = get_limited
        return client

    if create := provider._http_client_factory:
        limited(provider._own_http_client)
        provider._http_client_factory = lambda: limited(create())
    elif inherits_from(provider.__class__, "HuggingFaceProvider"):
        limited_inference(provider.client)
        provider._client_factory = lambda create=provider._client_factory: limited_inference(create())
    return provider


def has_own_transport(provider: Any) -> bool:
    return isinstance(provider._own_http_client, _HttpClient)


def remove_ambient_headers(client: Any, family: str | None) -> None:
    """Remove the headers that an SDK read from the environment, unless `family` is the SDK's own provider.

    Many providers use OpenAI's SDK, which would send them OpenAI's organization, project and custom headers.
    """
    sdk = type(client).__module__.partition(".")[0]
    if sdk not in ("openai", "anthropic") or sdk == family:
        return
    if sdk == "openai":
        client.organization = client.project = client.admin_api_key = None
    lines = os.environ.get(f"{sdk.upper()}_CUSTOM_HEADERS", "").split("\n")
    ambient = {(name.strip(), value.strip()) for name, _, value in (line.partition(":") for line in lines)}
    client._custom_headers = dict(header for header in client._custom_headers.items() if header not in ambient)


def tune_sdk_client(model: Model) -> None:
    """Adjust how a model's SDK client sends requests. No other model may share that client."""
    client: Any = getattr(model, "client", None)
    if api := openai_api(model):
        from agentpool.models.lowlevel.openai_requests import DirectCreate, MaxTokensCreate

        endpoint = client.chat.completions if api == "chat" else client.responses
        endpoint.create = DirectCreate(client, endpoint.create)
        if api == "chat" and model.system != "azure" and not client.base_url.host.endswith(_OPENAI_HOSTS):
            endpoint.create = MaxTokensCreate(endpoint.create)
    elif not inherits_from(type(model), "AnthropicModel"):
        return
    elif model.settings and isinstance(body := model.settings.get("extra_body"), dict):
        from anthropic import omit

        fields = cast(dict[str, object], body).items()
        model.settings["extra_body"] = {name: omit if value is None else value for name, value in fields}
    # As a model setting, `max_retries` would make pydantic-ai copy the client for each request.
    if model.settings and "max_retries" in model.settings:
        client.max_retries = model.settings.pop("max_retries")


def http_client() -> httpx2.AsyncClient:
    """An HTTP client with the same timeouts and user agent as pydantic-ai's default client."""
    return _HttpClient(
        timeout=httpx2.Timeout(DEFAULT_HTTP_TIMEOUT, connect=CONNECT_TIMEOUT),
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=100),
        headers={"User-Agent": get_user_agent()},
        event_hooks={
            "request": [ConnectPoolTimeoutCap(connect=CONNECT_TIMEOUT, pool=DEFAULT_HTTP_TIMEOUT)],
            "response": [limit_response],
        },
    )


class _HttpClient(httpx2.AsyncClient):
    """Creates its own transports, because httpx2 ignores HTTPS_PROXY and NO_PROXY when it is given a transport."""

    def _init_transport(self, *args: Any, **options: Any) -> httpx2.AsyncBaseTransport:
        return _TapTransport(HttpTransport())

    def _init_proxy_transport(self, proxy: httpx2.Proxy, *args: Any, **options: Any) -> httpx2.AsyncBaseTransport:
        if proxy.url.scheme == "http":
            return _TapTransport(HttpTransport(proxy))
        return _TapTransport(super()._init_proxy_transport(proxy, *args, **options))


class _TapTransport(httpx2.AsyncBaseTransport):
    """Connects event streams to the current tap, and converts JSON replies to streamed requests."""

    def __init__(self, transport: httpx2.AsyncBaseTransport) -> None:
        self._transport = transport

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        response = await self._transport.handle_async_request(request)
        tap = current_tap.get()
        if tap and is_event_stream(response):
            stream = TappedStream(response, tap)
        elif response.status_code == 200 and requests_stream(request):
            stream = EventsOnlyStream(response)
        else:
            return response
        await limit_response(response)
        headers = [pair for pair in response.headers.raw if pair[0].lower() != b"content-encoding"]
        return httpx2.Response(response.status_code, headers=headers, stream=stream, extensions=response.extensions)

    async def aclose(self) -> None:
        await self._transport.aclose()
