"""Credentials for an HTTP API."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Generator
from urllib.parse import quote_plus

import httpx2
from pydantic import BaseModel, ValidationError

from agentpool.errors import AgentPoolError
from agentpool.manifest.openapi import ApiAuthConfig, BasicAuthConfig, BearerAuthConfig, KeyAuthConfig, OAuthConfig

Flow = Generator[httpx2.Request, httpx2.Response, None]
AsyncFlow = AsyncGenerator[httpx2.Request, httpx2.Response]

_RENEW_EARLY = 30  # seconds


class SignInFailed(AgentPoolError):
    """No token was issued, so the API was not called."""


def auth_for(config: ApiAuthConfig | None) -> httpx2.Auth | None:
    match config:
        case None:
            return None
        case BasicAuthConfig():
            return httpx2.BasicAuth(config.username, config.password)
        case BearerAuthConfig():
            return _Key(KeyAuthConfig(name="Authorization", key=f"Bearer {config.token}"))
        case KeyAuthConfig():
            return _Key(config)
        case OAuthConfig():
            return _ClientCredentials(config)


class _Key(httpx2.Auth):
    def __init__(self, config: KeyAuthConfig) -> None:
        self._config = config

    def auth_flow(self, request: httpx2.Request) -> Flow:
        if self._config.location == "header":
            request.headers[self._config.name] = self._config.key
        else:
            request.url = request.url.copy_set_param(self._config.name, self._config.key)
        yield request


class _Grant(BaseModel):
    access_token: str
    expires_in: float = 3600


class _ClientCredentials(httpx2.Auth):
    """Keeps a token until it is about to expire, or is refused."""

    def __init__(self, config: OAuthConfig) -> None:
        self._config = config
        self._token = ""
        self._expiry = 0.0

    def sync_auth_flow(self, request: httpx2.Request) -> Flow:
        if time.monotonic() >= self._expiry:
            response = yield self._token_request(request)
            self._keep(response.status_code, response.read())
        request.headers["Authorization"] = f"Bearer {self._token}"
        yield request

    async def async_auth_flow(self, request: httpx2.Request) -> AsyncFlow:
        for _ in range(2):
            if fresh := time.monotonic() >= self._expiry:
                response = yield self._token_request(request)
                self._keep(response.status_code, await response.aread())
            request.headers["Authorization"] = f"Bearer {self._token}"
            if (yield request).status_code != 401 or fresh:
                return
            self._expiry = 0

    def _token_request(self, call: httpx2.Request) -> httpx2.Request:
        config = self._config
        form = {"grant_type": "client_credentials"} | ({"scope": " ".join(config.scopes)} if config.scopes else {})
        request = httpx2.Request("POST", config.token_url, data=form, extensions=call.extensions)
        basic = httpx2.BasicAuth(quote_plus(config.client_id), quote_plus(config.client_secret))
        return next(basic.auth_flow(request))

    def _keep(self, status: int, body: bytes) -> None:
        try:
            grant = _Grant.model_validate_json(body)
        except ValidationError:
            raise SignInFailed(f"`token_url` answered {status} and gave no token, so nothing was sent.") from None
        self._token, self._expiry = grant.access_token, time.monotonic() + grant.expires_in - _RENEW_EARLY
