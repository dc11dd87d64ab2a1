"""Replacements for the `create` methods of OpenAI's SDK."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any

import httpx2
from openai import APIConnectionError, APIStatusError, APITimeoutError, AsyncOpenAI, AsyncStream, NotGiven, Omit
from pydantic_core import PydanticSerializationError, to_json

_REQUEST_OPTIONS = ("extra_headers", "extra_query", "timeout")
_REQUIRED_FIELDS = {"model", "messages", "input", "stream"}
# A client with any of these has credentials that change, or modifies each request.
_PER_REQUEST_HOOKS = ("_api_key_provider", "_provider_runtime", "_workload_identity_auth", "custom_auth")
_UNSUPPORTED = re.compile(
    r"unsupported|not supported|unknown|unrecognized|not permitted|deprecated|instead", re.IGNORECASE
)


class DirectCreate:
    """Sends streamed requests without the SDK, which would copy the body and rebuild the URL and headers each time.

    The first request goes through the SDK. Later ones reuse its URL and headers with a new body. In all of them, a
    field that is None in `extra_body` is removed from the request.
    """

    def __init__(self, client: AsyncOpenAI, create: Callable[..., Awaitable[Any]]) -> None:
        self._client: Any = client
        self._create = create
        has_hooks = any(getattr(client, name, True) for name in _PER_REQUEST_HOOKS)
        self._headers_are_static = type(client) is AsyncOpenAI and not has_hooks
        self._template: _RequestTemplate | None = None

    async def __call__(self, **arguments: Any) -> Any:
        fields = {name: value for name, value in arguments.items() if not isinstance(value, (Omit, NotGiven))}
        extra_body: dict[str, Any] = fields.pop("extra_body", None) or {}
        if removed := {name for name, value in extra_body.items() if value is None}:
            fields = {name: value for name, value in fields.items() if name not in removed - _REQUIRED_FIELDS}
            extra_body = {name: value for name, value in extra_body.items() if name not in removed}
        options = {name: fields.pop(name) for name in _REQUEST_OPTIONS if name in fields}
        template = self._template if fields.get("stream") else None
        if template and template.options == options and (content := _encode(fields | extra_body)):
            return await self._send(template, content)
        result = await self._create(**fields, **options, extra_body=extra_body)
        if self._headers_are_static and fields.get("stream"):
            self._template = _RequestTemplate(options, result)
        return result

    async def _send(self, template: _RequestTemplate, content: bytes) -> AsyncStream[Any]:
        """Send a request, and raise the errors that the SDK would."""
        http: httpx2.AsyncClient = self._client._client
        request = httpx2.Request(
            "POST",
            template.url,
            headers=template.headers,
            cookies=http.cookies or None,
            content=content,
            extensions=template.extensions,
        )
        try:
            response = await http.send(request, stream=True)
            if not response.is_success:
                async with aclosing(response):
                    await response.aread()
                raise self._client._make_status_error_from_response(response)
        except httpx2.TimeoutException as error:
            raise APITimeoutError(request=request) from error
        except httpx2.RequestError as error:
            raise APIConnectionError(request=request) from error
        return AsyncStream(cast_to=template.event_type, response=response, client=self._client)


class MaxTokensCreate:
    """Sends the token limit as `max_tokens`, until the server refuses that name.

    Many compatible servers silently ignore `max_completion_tokens`, while those that require it return an error.
    """

    def __init__(self, create: Callable[..., Awaitable[Any]]) -> None:
        self._create = create
        self._refused = False

    async def __call__(self, **arguments: Any) -> Any:
        limit = arguments.get("max_completion_tokens")
        extra_body: dict[str, Any] = arguments.get("extra_body") or {}
        if self._refused or not isinstance(limit, int) or extra_body.get("max_tokens", limit) is None:
            return await self._create(**arguments)
        try:
            return await self._create(**arguments | {"max_tokens": limit, "max_completion_tokens": Omit()})
        except APIStatusError as error:
            body = str(error.body)
            if not (error.status_code in (400, 422) and "max_tokens" in body and _UNSUPPORTED.search(body)):
                raise
        result = await self._create(**arguments)
        self._refused = True
        return result


class _RequestTemplate:
    """Everything but the body of a streamed request that the SDK built."""

    def __init__(self, options: dict[str, Any], stream: Any) -> None:
        request: httpx2.Request = stream.response.request
        self.options = options
        self.event_type = stream._cast_to
        self.url = request.url
        self.extensions = dict(request.extensions)
        self.headers = request.headers.copy()
        self.headers.pop("content-length", None)
        configured: list[str] = [*stream._client.default_headers, *(options.get("extra_headers") or ())]
        if "cookie" not in map(str.lower, configured):  # the server set this cookie, and may replace it
            self.headers.pop("cookie", None)


def _encode(body: dict[str, Any]) -> bytes | None:
    """The body as JSON, or None if the SDK has to encode or refuse it."""
    with suppress(PydanticSerializationError):
        return to_json(body)
    return None
