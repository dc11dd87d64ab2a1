"""Reads the chunks of a Chat Completions stream. OpenAI's SDK would take keep-alives for chunks, and costs more."""

from __future__ import annotations

import asyncio
import json
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from typing import Any

import anyio
import httpx2
from openai import APIConnectionError, APIError, APITimeoutError
from openai.types.chat import ChatCompletionChunk
from pydantic import ValidationError

from agentpool.models.lowlevel.stream_tap import EventSplitter

DRAIN_TIMEOUT = 0.1
"""Seconds to wait for the end of a body after `[DONE]`. Only then can its connection be used again."""

_CONNECTION_ERRORS = (httpx2.RequestError, ssl.SSLError, anyio.EndOfStream)


async def read_chunks(response: httpx2.Response) -> AsyncGenerator[ChatCompletionChunk]:
    """Yield the response's chunks, and raise the errors that the SDK would."""
    splitter, body = EventSplitter(), response.aiter_bytes()
    try:
        async with aclosing(body):  # pyright: ignore[reportArgumentType]
            async for piece in body:
                for data in map(_data_of, splitter.feed(piece)):
                    if data.startswith(b"{"):
                        yield _parse_chunk(data, response.request)
                    elif data.startswith(b"[DONE]"):
                        await _drain(body)
                        return
    except httpx2.TimeoutException as error:
        raise APITimeoutError(request=response.request) from error
    except _CONNECTION_ERRORS as error:
        raise APIConnectionError(request=response.request) from error


def _data_of(event: bytes) -> bytes:
    return b"\n".join([line[5:] for line in event.split(b"\n") if line.startswith(b"data:")]).lstrip()


def _parse_chunk(data: bytes, request: httpx2.Request) -> ChatCompletionChunk:
    try:
        chunk = ChatCompletionChunk.model_validate_json(data, strict=True)
        fields: dict[str, Any] = chunk.model_extra or {}
    except ValidationError:  # like the SDK, accept whatever the server sends
        fields = json.loads(data.decode())
        chunk = ChatCompletionChunk.construct(**fields)
    match fields.get("error"):
        case {"message": str(message)} as error if message:
            raise APIError(message, request, body=error)
        case error if error:
            raise APIError("An error occurred during streaming", request, body=error)
        case _:
            return chunk


async def _drain(body: AsyncIterator[bytes]) -> None:
    with suppress(TimeoutError, *_CONNECTION_ERRORS):
        async with asyncio.timeout(DRAIN_TIMEOUT):
            async for _ in body:
                pass
