"""A response that is written piece by piece, for as long as its client stays."""

from __future__ import annotations

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from agentpool_server.web import ClientLeft, while_connected

HEADERS = {"cache-control": "no-store", "x-accel-buffering": "no"}
COMMENT = b": keep-alive\n\n"

Write = Callable[[bytes], Awaitable[None]]


class StreamedResponse(Response, ABC):
    """Its headers go out with the first write. Until then, an error can still be answered with a status."""

    media_type = "text/event-stream"
    keep_alive_after: float = 15
    """Seconds of silence."""

    def __init__(self, headers: Mapping[str, str] | None = None) -> None:
        self.status_code = 200
        self.init_headers({**HEADERS, **(headers or {})})
        self.begun = False
        self._written_at = 0.0

    @abstractmethod
    async def produce(self) -> bytes:
        """Write the body, but for its last piece, which is returned. Cancelled if the client leaves."""

    def keep_alive(self) -> bytes:
        return COMMENT

    def cut(self, reason: str) -> bytes:
        """The last piece of a stream whose caller has lost access: the protocol's error, if it has one."""
        return b""

    async def write(self, body: bytes = b"", *, last: bool = False) -> None:
        if not self.begun:
            self.begun, self._written_at = True, time.monotonic()
            await self._send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        if body or last:
            self._written_at = time.monotonic()
            await self._send({"type": "http.response.body", "body": body, "more_body": not last})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        scope["agentpool.cut"] = self.cut
        with suppress(ClientLeft):
            await while_connected(receive, self._write_all())

    async def _write_all(self) -> None:
        pinger = asyncio.create_task(self._break_silences())
        try:
            rest = await self.produce()
        finally:
            pinger.cancel()
        await self.write(rest, last=True)

    async def _break_silences(self) -> None:
        while True:
            silent_for = time.monotonic() - self._written_at if self.begun else 0
            if silent_for >= self.keep_alive_after:
                await self.write(self.keep_alive())
            else:
                await asyncio.sleep(self.keep_alive_after - silent_for)
