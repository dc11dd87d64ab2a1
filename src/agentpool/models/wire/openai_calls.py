"""Streamed requests to OpenAI's APIs, less the work that the SDK would repeat for each.

The SDK walks every message and tool by its type hints only to copy it, and builds the same address and headers each
time. So the first request goes through it, and later ones reuse that request's head with a new body.
"""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

import httpx2
from openai import APIConnectionError, APIStatusError, APITimeoutError, AsyncOpenAI, AsyncStream, NotGiven, Omit
from pydantic_core import PydanticSerializationError, to_json

_OPTIONS = ("extra_headers", "extra_query", "timeout")
_REQUIRED = {"model", "messages", "input", "stream"}
_UNSUPPORTED = re.compile(
    r"unsupported|not supported|unknown|unrecognized|not permitted|deprecated|instead", re.IGNORECASE
)
# Any of these gives a client credentials that change, or a say in each request.
_PER_REQUEST = ("_api_key_provider", "_provider_runtime", "_workload_identity_auth", "custom_auth")


class DirectCreate:
    """Stands in for the `create` of `client.chat.completions` or `client.responses`."""

    def __init__(self, client: AsyncOpenAI, create: Callable[..., Awaitable[Any]], history: str) -> None:
        """`history` names the argument that holds the messages."""
        self._client: Any = client
        self._create = create
        self._history = history
        self._is_plain = type(client) is AsyncOpenAI and not any(getattr(client, name, True) for name in _PER_REQUEST)
        self._precedent: _Precedent | None = None

    async def __call__(self, **arguments: Any) -> Any:
        given = {name: value for name, value in arguments.items() if not isinstance(value, (Omit, NotGiven))}
        extra_body: dict[str, Any] = given.pop("extra_body", None) or {}
        if removed := {name for name, value in extra_body.items() if value is None}:
            given = {name: value for name, value in given.items() if name not in removed - _REQUIRED}
            extra_body = {name: value for name, value in extra_body.items() if name not in removed}
        options = {name: given.pop(name) for name in _OPTIONS if name in given}
        precedent = self._precedent if given.get("stream") else None
        if precedent and precedent.options == options and (content := _encoded({**given, **extra_body})):
            return await self._repeat(precedent, content)
        # The SDK leaves `extra_body` as it is.
        bulk = {name: given[name] for name in (self._history, "tools") if isinstance(given.get(name), list)}
        emptied = dict.fromkeys(bulk, ())
        answer = await self._create(**given | emptied, **options, extra_body={**bulk, **extra_body})
        if self._is_plain and given.get("stream"):
            self._precedent = _Precedent(options, answer)
        return answer

    async def _repeat(self, precedent: _Precedent, content: bytes) -> AsyncStream[Any]:
        http: httpx2.AsyncClient = self._client._client
        request = httpx2.Request(
            "POST",
            precedent.url,
            headers=precedent.headers,
            cookies=http.cookies or None,
            content=content,
            extensions=precedent.extensions,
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
        return AsyncStream(cast_to=precedent.event_type, response=response, client=self._client)


class TokenLimitCreate:
    """Names the token limit `max_tokens`, until the server refuses that name.

    Many compatible servers ignore `max_completion_tokens` in silence, while those that want it say so.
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
            words = str(error.body)
            if not (error.status_code in (400, 422) and "max_tokens" in words and _UNSUPPORTED.search(words)):
                raise
        answer = await self._create(**arguments)
        self._refused = True
        return answer


class _Precedent:
    """What the SDK made of a request, besides its body."""

    def __init__(self, options: dict[str, Any], stream: Any) -> None:
        request: httpx2.Request = stream.response.request
        self.options = options
        self.event_type = stream._cast_to
        self.url = request.url
        self.extensions = dict(request.extensions)
        self.headers = request.headers.copy()
        self.headers.pop("content-length", None)
        configured: list[str] = [*stream._client.default_headers, *(options.get("extra_headers") or ())]
        if "cookie" not in map(str.lower, configured):  # it is the server's, which may set another
            self.headers.pop("cookie", None)


def _encoded(body: dict[str, Any]) -> bytes | None:
    try:
        return to_json(body)
    except PydanticSerializationError:  # it is for the SDK to encode, or to refuse
        return None
