"""Writes the SDK's event streams. Text, which is nearly all of one, is set into a frame that the SDK rendered once."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any, cast

from sse_starlette import EventSourceResponse
from sse_starlette.event import ensure_bytes  # pyright: ignore[reportUnknownVariableType]
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from agentpool_server.sse import encode
from agentpool_server.web import ClientLeft, while_connected

KEEP_ALIVE = 2
"""The Python SDK's client gives up after 5 seconds of silence."""

BLANK = secrets.token_hex(16)
"""An update with this text is not sent. It is kept as the pattern for those that `Frames.append` sends."""

_ENCODED_BLANK = encode(BLANK)


class Frames(Response):
    def __init__(self) -> None:
        self.pattern: list[bytes] | None = None

    def taking_over(self, response: EventSourceResponse) -> Frames:
        self.status_code, self.raw_headers = response.status_code, response.raw_headers
        self._events = cast("AsyncGenerator[Any]", response.body_iterator)  # pyright: ignore[reportUnknownMemberType]
        return self

    async def append(self, text: str) -> None:
        assert self.pattern
        await self._write(encode(text).join(self.pattern))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        with suppress(ClientLeft):
            await while_connected(receive, self._write_all())

    async def _write_all(self) -> None:
        pinger = asyncio.create_task(self._keep_alive())
        try:
            async for event in self._events:
                if _ENCODED_BLANK in (frame := ensure_bytes(event, "\r\n")):
                    self.pattern = frame.split(_ENCODED_BLANK)
                else:
                    await self._write(frame)
        finally:
            pinger.cancel()
            await self._events.aclose()
        await self._send({"type": "http.response.body", "body": b""})

    async def _write(self, body: bytes) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE)
            await self._write(b": keep-alive\r\n\r\n")
