"""Sending a request to an HTTP API, and wording its response for a model."""

from __future__ import annotations

import asyncio
from contextlib import aclosing

import httpx2
from pydantic_ai.exceptions import ToolFailed

from agentpool.manifest.openapi import OpenApiConfig
from agentpool.tools.openapi.auth import auth_for


class Api:
    def __init__(self, config: OpenApiConfig) -> None:
        self._config = config
        self._auth = auth_for(config.auth)
        self._tls = httpx2.create_ssl_context()

    async def send(self, request: httpx2.Request, *, changes: bool) -> str:
        """Raises `ToolFailed` unless the API answers with a success."""
        config = self._config
        request.headers.setdefault("Accept", "application/json, */*;q=0.5")
        request.headers.setdefault("User-Agent", "agentpool")
        request.headers.update(config.headers)
        doubt = " It may or may not have taken effect." if changes else ""
        try:
            # A client for each call, so that nothing stays open when a reload drops the tool.
            async with (
                asyncio.timeout(config.timeout),
                httpx2.AsyncClient(auth=self._auth, verify=self._tls, timeout=None) as client,
                aclosing(await client.send(request, stream=True)) as response,
            ):
                body = await self._read(response)
        except httpx2.ConnectError as error:
            raise ToolFailed(f"The API could not be reached, so nothing was sent: {error}") from error
        except TimeoutError:
            raise ToolFailed(f"The API did not answer within {config.timeout:g} s.{doubt}") from None
        except httpx2.HTTPError as error:
            raise ToolFailed(f"The call broke off ({type(error).__name__}).{doubt}") from error
        status = f"{response.status_code} {response.reason_phrase}".strip()
        if response.is_redirect:
            raise ToolFailed(f"The API answered {status}, and redirects are not followed.{doubt}")
        if not response.is_success:
            raise ToolFailed(f"The API answered {status}. {body}".strip())
        return body or status

    async def _read(self, response: httpx2.Response) -> str:
        limit, content = self._config.max_response, bytearray()
        async for chunk in response.aiter_bytes():
            content += chunk
            if len(content) > limit:
                break
        if b"\0" in content and not response.charset_encoding:
            return f"[The response is {response.headers.get('content-type', 'binary')}, and cannot be shown.]"
        text = content[:limit].decode(response.encoding or "utf-8", "replace")
        return f"{text}\n[Cut off after {limit} bytes. Ask for less.]" if len(content) > limit else text
