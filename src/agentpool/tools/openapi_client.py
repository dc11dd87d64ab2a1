"""Sends requests to an OpenAPI toolset's server, with its credentials, and formats the responses for a model."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import aclosing
from functools import partial
from urllib.parse import quote, quote_plus

import httpx2
from pydantic import BaseModel, ValidationError
from pydantic_ai.exceptions import ToolFailed

from agentpool.errors import AgentPoolError
from agentpool.manifest.tools import (
    ApiAuthConfig,
    BasicAuthConfig,
    BearerAuthConfig,
    KeyAuthConfig,
    OAuthConfig,
    OpenApiConfig,
)
from agentpool.network import connection_problem
from agentpool.response_limits import limit_response

_RENEW_EARLY = 30  # seconds before a token expires
# The headers that point to the rest of a result, or say when to retry.
_SHOWN_HEADERS = re.compile(
    r"link|location|operation-location|content-range|retry-after|(x-)?(total(-count|-pages)?|next-(page|cursor|token))"
    r"|x-pagination(-.*)?|x-wp-total(pages)?|x-ms-continuation"
)
_MIN_SECRET_LENGTH = 8  # redacting a shorter text would mangle ordinary words


class ApiClient:
    def __init__(self, config: OpenApiConfig) -> None:
        self._config = config
        self._auth = auth_for(config.auth)
        self._tls = httpx2.create_ssl_context()

    async def send(self, request: httpx2.Request, *, has_effects: bool) -> str:
        """The response as text for the model. Raises `ToolFailed` unless its status is a success."""
        config = self._config
        request.headers.setdefault("Accept", "application/json, */*;q=0.5")
        request.headers.setdefault("User-Agent", "agentpool")
        request.headers.update(config.headers)
        uncertainty = " It may or may not have taken effect." if has_effects else ""
        try:
            # A client for each call, so that nothing stays open when a reload drops the tool.
            async with (
                asyncio.timeout(config.timeout),
                httpx2.AsyncClient(auth=self._auth, verify=self._tls, timeout=None) as client,
                aclosing(await client.send(request, stream=True)) as response,
            ):
                body = await self._read_body(response)
        except (httpx2.ConnectError, httpx2.ProxyError) as error:
            cause = connection_problem(error) or error
            raise ToolFailed(f"The API could not be reached, so nothing was sent: {cause}") from error
        except TimeoutError:
            raise ToolFailed(f"The API did not answer within {config.timeout:g} s.{uncertainty}") from None
        except httpx2.HTTPError as error:
            raise ToolFailed(f"The call broke off ({type(error).__name__}).{uncertainty}") from error
        status = f"{response.status_code} {response.reason_phrase}".strip()
        if response.is_redirect:
            raise ToolFailed(f"The API answered {status}, and redirects are not followed.{uncertainty}")
        notes = [
            f"[{name.title()}: {value}]" for name, value in response.headers.items() if _SHOWN_HEADERS.fullmatch(name)
        ]
        if "next" in response.links:
            notes.append("[There is a next page. To get it, call again with the parameters of the `next` link.]")
        text = body or status if response.is_success else f"The API answered {status}. {body}".strip()
        text = self._redact_credentials("\n".join([text, *notes]), request)
        if not response.is_success:
            raise ToolFailed(text)
        return text

    def _redact_credentials(self, text: str, request: httpx2.Request) -> str:
        """An API may echo a credential in a form that the manifest lacks: an issued token, or an encoded key."""
        forms = {request.headers.get("authorization", "").rpartition(" ")[2]}
        if isinstance(auth := self._config.auth, KeyAuthConfig):
            forms |= {quote(auth.key), quote(auth.key, safe=""), quote_plus(auth.key)}
        for form in forms:
            if len(form) >= _MIN_SECRET_LENGTH:
                text = text.replace(form, "[redacted]")
        return text

    async def _read_body(self, response: httpx2.Response) -> str:
        limit, content = self._config.max_response, bytearray()
        async for chunk in response.aiter_bytes():
            content += chunk
            if len(content) > limit:
                break
        if b"\0" in content and not response.charset_encoding:
            return f"[The response is {response.headers.get('content-type', 'binary')}, and cannot be shown.]"
        text = content[:limit].decode(response.encoding or "utf-8", "replace")
        return f"{text}\n[Cut off after {limit} bytes. Ask for less.]" if len(content) > limit else text


class TokenRequestFailed(AgentPoolError):
    """No token was issued, so the API was not called."""


def auth_for(config: ApiAuthConfig | None) -> httpx2.Auth | Callable[[httpx2.Request], httpx2.Request] | None:
    match config:
        case None:
            return None
        case BasicAuthConfig():
            return httpx2.BasicAuth(config.username, config.password)
        case BearerAuthConfig():
            return partial(_add_key, KeyAuthConfig(name="Authorization", key=f"Bearer {config.token}"))
        case KeyAuthConfig():
            return partial(_add_key, config)
        case OAuthConfig():
            return _ClientCredentialsAuth(config)


def _add_key(config: KeyAuthConfig, request: httpx2.Request) -> httpx2.Request:
    if config.location == "header":
        request.headers[config.name] = config.key
    else:
        request.url = request.url.copy_set_param(config.name, config.key)
    return request


class _TokenResponse(BaseModel):
    access_token: str
    expires_in: float = 3600


class _ClientCredentialsAuth(httpx2.Auth):
    """OAuth's client credentials flow. A token is reused until it is about to expire or is refused."""

    def __init__(self, config: OAuthConfig) -> None:
        self._config = config
        self._token = ""
        self._expiry = 0.0

    def sync_auth_flow(self, request: httpx2.Request) -> Generator[httpx2.Request, httpx2.Response]:
        if time.monotonic() >= self._expiry:
            response = yield self._token_request(request)
            self._store_token(response.status_code, response.read())
        request.headers["Authorization"] = f"Bearer {self._token}"
        yield request

    async def async_auth_flow(self, request: httpx2.Request) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        for _ in range(2):
            if is_new := time.monotonic() >= self._expiry:
                response = yield self._token_request(request)
                await limit_response(response)
                self._store_token(response.status_code, await response.aread())
            request.headers["Authorization"] = f"Bearer {self._token}"
            if (yield request).status_code != 401 or is_new:
                return
            self._expiry = 0

    def _token_request(self, call: httpx2.Request) -> httpx2.Request:
        config = self._config
        form = {"grant_type": "client_credentials"} | ({"scope": " ".join(config.scopes)} if config.scopes else {})
        request = httpx2.Request("POST", config.token_url, data=form, extensions=call.extensions)
        basic = httpx2.BasicAuth(quote_plus(config.client_id), quote_plus(config.client_secret))
        return next(basic.auth_flow(request))

    def _store_token(self, status: int, body: bytes) -> None:
        try:
            issued = _TokenResponse.model_validate_json(body)
        except ValidationError:
            raise TokenRequestFailed(f"`token_url` answered {status} and gave no token, so nothing was sent.") from None
        self._token, self._expiry = issued.access_token, time.monotonic() + issued.expires_in - _RENEW_EARLY
