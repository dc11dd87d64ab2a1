"""A relay to PostgreSQL on loopback that delays each answer. `GET /stats` counts round trips and lock timeouts."""

from __future__ import annotations

import argparse
import asyncio
import contextlib

from mock_upstream import send_json

READY_FOR_QUERY = b"Z\0\0\0\5"
LOCK_TIMEOUT = b"\0C55P03\0"


class SlowRelay:
    def __init__(self, target: int, delay: float) -> None:
        self.target, self.delay = target, delay
        self.counts = {"round_trips": 0, "lock_timeouts": 0}

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            if (first := await reader.read(2**16)).startswith(b"GET /stats "):
                send_json(writer, self.counts)
            elif first:
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.target)
                far_writer.write(first)
                await asyncio.gather(self._requests(reader, far_writer), self._answers(far_reader, writer))

    async def _requests(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            while data := await reader.read(2**16):
                writer.write(data)

    async def _answers(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        loop = asyncio.get_running_loop()
        while data := await reader.read(2**16):
            self.counts["round_trips"] += data.count(READY_FOR_QUERY)
            self.counts["lock_timeouts"] += data.count(LOCK_TIMEOUT)
            loop.call_later(self.delay, writer.write, data)
        await asyncio.sleep(self.delay)
        writer.close()


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--target", type=int, required=True)
    parser.add_argument("--delay-ms", type=float, required=True)
    args = parser.parse_args()
    relay = SlowRelay(args.target, args.delay_ms / 1000)
    async with await asyncio.start_server(relay.serve, "127.0.0.1", args.port) as server:
        await server.serve_forever()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main())
