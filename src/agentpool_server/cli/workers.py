"""The first process of `serve --workers`. It holds the port and keeps the workers going, and serves nothing itself.

One of the daemons of `serve --workers`, and its line to the supervisor.

Orders come over that line and not as signals, since a terminal or systemd signals every process of the group: one
passed on would count as the second, which cuts the drain short. When the line closes, the worker stops at once.
"""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Self

from agentpool.errors import Unavailable
from agentpool_server.cli import process

logger = logging.getLogger(__name__)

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


FIRST_PAUSE = 0.5
LONGEST_PAUSE = 30


class WorkerSupervisor:
    def __init__(self, reserved: socket.socket, count: int) -> None:
        self._reserved = reserved
        self._count = count
        self._lines: dict[int, socket.socket] = {}
        """To each worker that lives, by its number."""
        self._ready: set[int] = set()
        self._started = False
        self._stopping = asyncio.Event()
        self._status = 0

    async def serve(self) -> int:
        """Until cancelled, and then until the workers have drained. Gives the exit status."""
        keepers = [asyncio.create_task(self._keep(number)) for number in range(1, self._count + 1)]
        with process.on_hangup(lambda: self._tell_all(RELOAD)):
            with suppress(asyncio.CancelledError):
                await asyncio.wait(keepers, return_when=asyncio.FIRST_COMPLETED)
            self._stopping.set()
            self._tell_all(DRAIN)
            with suppress(asyncio.CancelledError):
                await asyncio.wait(keepers)
            for line in self._lines.values():
                with suppress(OSError):
                    line.shutdown(socket.SHUT_WR)
            with suppress(asyncio.CancelledError):
                await asyncio.wait(keepers, timeout=LAST_CHANCE)
            for keeper in keepers:
                keeper.cancel()
            await asyncio.wait(keepers)
        for keeper in keepers:
            if keeper.cancelled():
                self._status = 1
            else:
                keeper.result()
        return self._status

    async def _keep(self, number: int) -> None:
        """Replace a worker each time that it ends. Returns if the daemon is to stop."""
        pause = FIRST_PAUSE
        while not self._stopping.is_set():
            status = await self._run(number)
            was_ready = number in self._ready
            self._ready.discard(number)
            if self._stopping.is_set():
                self._status = self._status or int(was_ready and status != 0)
                return
            ending = f"by signal {-status}" if status < 0 else f"with status {status}"
            if not was_ready and not (self._started and self._ready):
                logger.error("Worker %d ended %s as it started. Stopping.", number, ending)
                self._status = max(status, 1)
                self._stopping.set()
                return
            pause = FIRST_PAUSE if was_ready else min(2 * pause, LONGEST_PAUSE)
            logger.warning("Worker %d ended %s. Starting another in %g s.", number, ending, pause)
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._stopping.wait()

    async def _run(self, number: int) -> int:
        """Run this process's own command again, as a worker."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(False)
            self._lines[number] = ours
            shared = self._reserved.fileno(), theirs.fileno()
            environment = {**os.environ, VARIABLE: " ".join(map(str, (number, *shared)))}
            worker = None
            try:
                worker = await asyncio.create_subprocess_exec(
                    sys.executable, *sys.orig_argv[1:], env=environment, pass_fds=shared
                )
                theirs.close()
                with suppress(ConnectionError):
                    if await asyncio.get_running_loop().sock_recv(ours, 1) == READY:
                        self._note_ready(number, worker.pid)
                return await worker.wait()
            except OSError as error:
                raise Unavailable(f"Cannot start a worker: {error}") from error
            finally:
                del self._lines[number]
                if worker and worker.returncode is None:
                    logger.error("Worker %d does not stop. Killing it.", number)
                    worker.kill()
                    await worker.wait()

    def _note_ready(self, number: int, pid: int) -> None:
        logger.info("Worker %d is ready, as process %d", number, pid)
        self._ready.add(number)
        if not self._started and len(self._ready) == self._count:
            self._started = True
            _tell(self._lines[number], ANNOUNCE)

    def _tell_all(self, order: bytes) -> None:
        for line in self._lines.values():
            _tell(line, order)


def _tell(line: socket.socket, order: bytes) -> None:
    with suppress(OSError):  # it has just ended
        line.send(order)
