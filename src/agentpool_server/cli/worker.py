"""One of the daemons of `serve --workers`, and its line to the supervisor.

Orders come over that line and not as signals, since a terminal or systemd signals every process of the group: one
passed on would count as the second, which cuts the drain short. When the line closes, the worker stops at once.
"""

from __future__ import annotations

import os
import signal
import socket
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Self

from agentpool_server.cli import process

VARIABLE = "AGENTPOOL_WORKER"
READY, ANNOUNCE, RELOAD, DRAIN, CLOSED = b"y", b"a", b"r", b"d", b""

LAST_CHANCE = 15
"""How long a worker has to end once its line has closed."""


class Worker:
    def __init__(self, number: int, reserved: socket.socket, line: socket.socket) -> None:
        self.number = number
        self.reserved = reserved
        self._line = line
        self._announce: Callable[[], None] | None = None

    @classmethod
    def inherited(cls) -> Self | None:
        """This process, if a supervisor started it. The programs that it starts inherit none of that."""
        if not (given := os.environ.pop(VARIABLE, None)):
            return None
        number, *descriptors = map(int, given.split())
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return cls(number, *(socket.socket(fileno=descriptor) for descriptor in descriptors))

    def report_ready(self, announce: Callable[[], None]) -> None:
        """The last worker to be ready is told to `announce` the daemon."""
        self._announce = announce
        with suppress(OSError):
            self._line.send(READY)

    @asynccontextmanager
    async def obeying(self, reload: Callable[[], None], halt: Callable[[], Awaitable[None]]) -> AsyncGenerator[None]:
        """Cancel the current task, once, when it is time to drain. `halt` cuts the drain short."""
        import asyncio

        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        stoppable = [task] if task else []
        halting: list[asyncio.Future[None]] = []

        def drain() -> None:
            if stoppable:
                stoppable.pop().cancel()

        def stop_now() -> None:
            if self._announce:  # before that, it may have no pool to halt
                halting.append(asyncio.ensure_future(halt()))
            drain()

        orders = {ANNOUNCE: lambda: self._announce and self._announce(), RELOAD: reload, DRAIN: drain, CLOSED: stop_now}
        threading.Thread(target=self._listen, args=(loop.call_soon_threadsafe, orders), daemon=True).start()
        with process.on_signal(signal.SIGINT, drain), process.on_signal(signal.SIGTERM, drain):
            try:
                yield
            finally:
                stoppable.clear()
                self._announce = None
                await asyncio.gather(*halting)

    def _listen(self, call: Callable[..., object], orders: Mapping[bytes, Callable[[], object]]) -> None:
        """In a thread, so that a worker whose event loop is stuck does not outlive the supervisor either."""
        order = None
        while order != CLOSED:
            try:
                order = self._line.recv(1)
            except OSError:
                order = CLOSED
            with suppress(RuntimeError):  # the loop has closed
                call(orders[order])
        time.sleep(LAST_CHANCE)
        os._exit(1)
