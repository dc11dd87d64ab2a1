"""Bounds on the bodies that other servers send: providers, remote agents and the servers behind tools."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import cache
from typing import Any

import httpx2

from agentpool.errors import RunError

MAX_BODY_BYTES = 64 * 2**20
MAX_STREAM_BYTES = 256 * 2**20
"""More than for other bodies, since a stream wraps each token in an event of some hundred bytes."""


class ResponseTooLarge(httpx2.DecodingError):
    def __init__(self, limit: int) -> None:
        super().__init__(f"its response is over {limit >> 20} MiB")


def response_too_long(limit: int) -> RunError:
    return RunError(f"A response passed the {int(limit)} characters of limits.max_response_size.", "limit_exceeded")


def is_event_stream(response: httpx2.Response) -> bool:
    return response.headers.get("content-type", "").startswith("text/event-stream")


async def limit_response(response: httpx2.Response) -> None:
    """An event hook. Reading the response raises `ResponseTooLarge` past the limit, counted after decompression."""
    response.__class__ = _limited(type(response))  # a wrapped stream would see only the compressed bytes


@cache
def _limited(base: type[httpx2.Response]) -> type[httpx2.Response]:
    """Some providers' SDKs use httpx, whose responses have the same methods as httpx2's."""

    class LimitedResponse(base):
        async def aiter_bytes(self, chunk_size: int | None = None) -> AsyncGenerator[bytes]:
            limit, size = MAX_STREAM_BYTES if is_event_stream(self) else MAX_BODY_BYTES, 0
            source: Any = super().aiter_bytes(chunk_size)
            async with aclosing(source) as pieces:
                async for piece in pieces:
                    if (size := size + len(piece)) > limit:
                        raise ResponseTooLarge(limit)
                    yield piece

    return base if base.__name__ == LimitedResponse.__name__ else LimitedResponse
