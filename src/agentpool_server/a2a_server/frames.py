"""Writes the SDK's event streams. Text, which is nearly all of one, is set into a frame that the SDK rendered once."""

from __future__ import annotations

import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, cast

from sse_starlette import EventSourceResponse
from sse_starlette.event import ensure_bytes  # pyright: ignore[reportUnknownVariableType]

from agentpool_server.sse import encode
from agentpool_server.streams import StreamedResponse

KEEP_ALIVE = 2
"""The Python SDK's client gives up after 5 seconds of silence."""

BLANK = secrets.token_hex(16)
"""An update with this text is not sent. It is kept as the pattern for those that `A2aFrameWriter.append` sends."""

_ENCODED_BLANK = encode(BLANK)


class A2aFrameWriter(StreamedResponse):
    keep_alive_after = KEEP_ALIVE

    def __init__(self) -> None:
        super().__init__()
        self.pattern: list[bytes] | None = None

    def taking_over(self, response: EventSourceResponse) -> A2aFrameWriter:
        self.status_code, self.raw_headers = response.status_code, response.raw_headers
        self._events = cast("AsyncGenerator[Any]", response.body_iterator)  # pyright: ignore[reportUnknownMemberType]
        return self

    async def append(self, text: str) -> None:
        assert self.pattern
        await self.write(encode(text).join(self.pattern))

    async def produce(self) -> bytes:
        async with aclosing(self._events):
            await self.write()
            async for event in self._events:
                if _ENCODED_BLANK in (frame := ensure_bytes(event, "\r\n")):
                    self.pattern = frame.split(_ENCODED_BLANK)
                else:
                    await self.write(frame)
        return b""

    def keep_alive(self) -> bytes:
        return b": keep-alive\r\n\r\n"
