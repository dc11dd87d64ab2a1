"""An HTTP proxy that tunnels to one port on loopback, and to nothing else. `GET /stats` counts its tunnels."""

from __future__ import annotations

import argparse
import asyncio
import contextlib

from mock_upstream import send_json


class MockProxy:
    def __init__(self, target: int) -> None:
        self.target = target
        self.tunnels = 0

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            head = await reader.readuntil(b"\r\n\r\n")
            if head.startswith(b"CONNECT 127.0.0.1:%d " % self.target):
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.target)
                writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
                self.tunnels += 1
                await asyncio.gather(relay(reader, far_writer), relay(far_reader, writer))
            elif head.startswith(b"GET /stats "):
                send_json(writer, {"tunnels": self.tunnels})
            else:
                send_json(writer, {}, b"403 Forbidden")


async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--target", type=int, required=True)
    args = parser.parse_args()
    async with await asyncio.start_server(MockProxy(args.target).serve, "127.0.0.1", args.port, backlog=2048) as server:
        await server.serve_forever()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main())
