"""Just enough HTTP/1.1 and WebSocket for a load client, which must cost far less than the server it measures."""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import AsyncGenerator, Mapping
from contextlib import closing
from typing import Any, Self


class BadReply(Exception):
    """The server's reply was incomplete or wrong."""


class Connection:
    """One keep-alive connection to a port on loopback."""

    def __init__(self, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._port = port
        self._reader = reader
        self._writer = writer

    @classmethod
    async def open(cls, port: int) -> Self:
        return cls(port, *await asyncio.open_connection("127.0.0.1", port, limit=2**20))

    def close(self) -> None:
        self._writer.close()

    def pause(self) -> None:
        """Read nothing from the socket until `resume`."""
        self._transport.pause_reading()

    def resume(self) -> None:
        self._transport.resume_reading()

    def send(self, path: str, body: object = None, headers: Mapping[str, str] | None = None) -> None:
        """A POST, or without a body a GET."""
        content = "" if body is None else json.dumps(body)
        extra = "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items())
        self._writer.write(
            f"{'POST' if content else 'GET'} {path} HTTP/1.1\r\nhost: 127.0.0.1:{self._port}\r\n{extra}"
            f"authorization: Bearer unused\r\ncontent-type: application/json\r\n"
            f"content-length: {len(content)}\r\n\r\n{content}".encode()
        )

    async def whole(self, *also: bytes) -> bytes:
        return b"".join([piece async for piece in self._body(b"200", *also)])

    async def events(self) -> AsyncGenerator[bytes]:
        """The data of each server-sent event of a response."""
        pending = b""
        async for piece in self._body(b"200"):
            *lines, pending = (pending + piece).split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    yield line[5:].strip()

    async def fetch(self, path: str, body: object = None) -> Any:
        self.send(path, body)
        return json.loads(await self.whole(b"202", b"204") or b"null")

    async def upgrade(self, path: str) -> None:
        handshake = {"sec-websocket-key": "AAAAAAAAAAAAAAAAAAAAAA==", "sec-websocket-version": "13"}
        self.send(path, None, {"connection": "upgrade", "upgrade": "websocket", **handshake})
        await self._head(b"101")

    def send_message(self, message: object) -> None:
        payload = json.dumps(message).encode().ljust(126)  # so that its length always takes the two-byte form
        self._writer.write(b"\x81\xfe" + len(payload).to_bytes(2) + bytes(4) + payload)

    async def receive_message(self) -> Any:
        while True:
            kind, length = await self._reader.readexactly(2)
            if length >= 126:
                length = int.from_bytes(await self._reader.readexactly(2 if length == 126 else 8))
            payload = await self._reader.readexactly(length)
            if kind == 0x81:
                return json.loads(payload)

    @property
    def _transport(self) -> Any:
        return self._writer.transport

    async def _head(self, *statuses: bytes) -> bytes:
        head = await self._reader.readuntil(b"\r\n\r\n")
        if head[9:12] not in statuses:
            raise BadReply(f"{head.splitlines()[0]!r} {await self._reader.read(300)!r}")
        return head

    async def _body(self, *statuses: bytes) -> AsyncGenerator[bytes]:
        head = await self._head(*statuses)
        if length := re.search(rb"(?im)^content-length:\s*(\d+)", head):
            yield await self._reader.readexactly(int(length[1]))
        elif not head.startswith(b"HTTP/1.1 204"):
            while size := int(await self._reader.readuntil(b"\r\n"), 16):
                yield (await self._reader.readexactly(size + 2))[:-2]
            await self._reader.readexactly(2)


async def fetch(port: int, path: str, body: object = None) -> Any:
    with closing(await Connection.open(port)) as connection:
        return await connection.fetch(path, body)
