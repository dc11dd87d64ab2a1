"""A relay to PostgreSQL on loopback that delays each answer. `GET /stats` counts round trips and lock timeouts."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import time
from collections import deque
from functools import partial
from typing import Any

import uvloop
from mock_upstream import send_json

READY_FOR_QUERY = b"Z\0\0\0\5"
LOCK_TIMEOUT = b"\0C55P03\0"

counts = {"round_trips": 0, "lock_timeouts": 0}


class ClientSide(asyncio.Protocol):
    """Passes requests on at once. Protocols cost less CPU than streams, and the replicas share these cores."""

    def __init__(self, target: int, delay: float) -> None:
        self.target, self.delay = target, delay
        self.connecting: asyncio.Task[None] | None = None
        self.database: asyncio.Transport | None = None

    def connection_made(self, transport: Any) -> None:
        self.client = transport

    def data_received(self, data: bytes) -> None:
        if self.database:
            self.database.write(data)
        elif data.startswith(b"GET /stats "):
            send_json(self.client, counts)
            self.client.close()
        else:
            self.client.pause_reading()
            self.connecting = asyncio.create_task(self._connect(data))

    def connection_lost(self, exc: Exception | None) -> None:
        if self.database:
            self.database.close()

    async def _connect(self, first: bytes) -> None:
        protocol = partial(DatabaseSide, self.client, self.delay)
        self.database, _ = await asyncio.get_running_loop().create_connection(protocol, "127.0.0.1", self.target)
        self.database.write(first)
        self.client.resume_reading()


class DatabaseSide(asyncio.Protocol):
    """Passes answers on after the delay."""

    def __init__(self, client: asyncio.Transport, delay: float) -> None:
        self.client, self.delay = client, delay
        self.held: deque[tuple[float, bytes]] = deque()
        """Each answer with the time at which it is due. An empty one stands for the end of the connection."""

    def data_received(self, data: bytes) -> None:
        counts["round_trips"] += data.count(READY_FOR_QUERY)
        counts["lock_timeouts"] += data.count(LOCK_TIMEOUT)
        self.held.append((time.perf_counter() + self.delay, data))
        if len(self.held) == 1:
            self._release()

    def connection_lost(self, exc: Exception | None) -> None:
        self.data_received(b"")

    def _release(self) -> None:
        while self.held and not self.client.is_closing():
            if (left := self.held[0][0] - time.perf_counter()) > 0:  # uvloop's timers count whole milliseconds
                asyncio.get_running_loop().call_later(max(left, 0.001), self._release)
                return
            if data := self.held.popleft()[1]:
                self.client.write(data)
            else:
                self.client.close()


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--target", type=int, required=True)
    parser.add_argument("--delay-ms", type=float, required=True)
    args = parser.parse_args()
    protocol = partial(ClientSide, args.target, args.delay_ms / 1000)
    async with await asyncio.get_running_loop().create_server(protocol, "127.0.0.1", args.port) as server:
        await server.serve_forever()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        uvloop.run(main())
