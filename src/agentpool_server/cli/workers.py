"""The processes of `serve --workers`: a supervisor, which holds the port and restarts workers, and the workers.

The supervisor sends commands over a control socket, not as signals. A terminal or systemd signals the whole process
group, so a forwarded signal would count as a second one and cut the drain short. When the control socket closes, the
worker stops at once.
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

WORKER_VARIABLE = "AGENTPOOL_WORKER"
READY, ANNOUNCE, RELOAD, DRAIN, CLOSED = b"y", b"a", b"r", b"d", b""

EXIT_TIMEOUT = 15
"""Seconds that a worker has to exit after its control socket closes."""


FIRST_RESTART_DELAY = 0.5
MAX_RESTART_DELAY = 30


class WorkerSupervisor:
    """Starts the workers and replaces those that exit. It serves no requests itself."""

    def __init__(self, reserved: socket.socket, count: int) -> None:
        self._reserved = reserved
        self._count = count
        self._controls: dict[int, socket.socket] = {}
        """The control socket of each live worker, by worker number."""
        self._ready: set[int] = set()
        self._started = False
        self._stopping = asyncio.Event()
        self._status = 0

    async def serve(self) -> int:
        """Run until cancelled, then wait for the workers to drain. Returns the exit status."""
        tasks = [asyncio.create_task(self._supervise(number)) for number in range(1, self._count + 1)]
        with process.on_hangup(lambda: self._broadcast(RELOAD)):
            with suppress(asyncio.CancelledError):
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            self._stopping.set()
            self._broadcast(DRAIN)
            with suppress(asyncio.CancelledError):
                await asyncio.wait(tasks)
            for control in self._controls.values():
                with suppress(OSError):
                    control.shutdown(socket.SHUT_WR)
            with suppress(asyncio.CancelledError):
                await asyncio.wait(tasks, timeout=EXIT_TIMEOUT)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        for task in tasks:
            if task.cancelled():
                self._status = 1
            else:
                task.result()
        return self._status

    async def _supervise(self, number: int) -> None:
        """Restart one worker whenever it exits. Returns when the daemon must stop."""
        delay = FIRST_RESTART_DELAY
        while not self._stopping.is_set():
            status = await self._run_worker(number)
            was_ready = number in self._ready
            self._ready.discard(number)
            if self._stopping.is_set():
                self._status = self._status or int(was_ready and status != 0)
                return
            cause = f"by signal {-status}" if status < 0 else f"with status {status}"
            if not was_ready and not (self._started and self._ready):
                logger.error("Worker %d ended %s as it started. Stopping.", number, cause)
                self._status = max(status, 1)
                self._stopping.set()
                return
            delay = FIRST_RESTART_DELAY if was_ready else min(2 * delay, MAX_RESTART_DELAY)
            logger.warning("Worker %d ended %s. Starting another in %g s.", number, cause, delay)
            with suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await self._stopping.wait()

    async def _run_worker(self, number: int) -> int:
        """Start this process's command line again as a worker, and return its exit status."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(False)
            self._controls[number] = ours
            shared = self._reserved.fileno(), theirs.fileno()
            environment = {**os.environ, WORKER_VARIABLE: " ".join(map(str, (number, *shared)))}
            worker = None
            try:
                worker = await asyncio.create_subprocess_exec(
                    sys.executable, *sys.orig_argv[1:], env=environment, pass_fds=shared
                )
                theirs.close()
                with suppress(ConnectionError):
                    if await asyncio.get_running_loop().sock_recv(ours, 1) == READY:
                        self._mark_ready(number, worker.pid)
                return await worker.wait()
            except OSError as error:
                raise Unavailable(f"Cannot start a worker: {error}") from error
            finally:
                del self._controls[number]
                if worker and worker.returncode is None:
                    logger.error("Worker %d does not stop. Killing it.", number)
                    worker.kill()
                    await worker.wait()

    def _mark_ready(self, number: int, pid: int) -> None:
        logger.info("Worker %d is ready, as process %d", number, pid)
        self._ready.add(number)
        if not self._started and len(self._ready) == self._count:
            self._started = True
            _send(self._controls[number], ANNOUNCE)

    def _broadcast(self, command: bytes) -> None:
        for control in self._controls.values():
            _send(control, command)


class WorkerProcess:
    """A worker's end of the control socket, and the port that it inherited."""

    def __init__(self, number: int, reserved: socket.socket, control: socket.socket) -> None:
        self.number = number
        self.reserved = reserved
        self._control = control
        self._announce: Callable[[], None] | None = None

    @classmethod
    def inherited(cls) -> Self | None:
        """This process's worker, if a supervisor started it. Its own subprocesses do not inherit the sockets."""
        if not (given := os.environ.pop(WORKER_VARIABLE, None)):
            return None
        number, *descriptors = map(int, given.split())
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return cls(number, *(socket.socket(fileno=descriptor) for descriptor in descriptors))

    def report_ready(self, announce: Callable[[], None]) -> None:
        """Report to the supervisor, which has the last worker to become ready call `announce`."""
        self._announce = announce
        with suppress(OSError):
            self._control.send(READY)

    @asynccontextmanager
    async def handling_commands(
        self, reload: Callable[[], None], halt: Callable[[], Awaitable[None]]
    ) -> AsyncGenerator[None]:
        """Handle commands and signals. A drain cancels the current task once; `halt` cuts a drain short."""
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        stoppable = [task] if task else []
        halting: list[asyncio.Future[None]] = []

        def drain() -> None:
            if stoppable:
                stoppable.pop().cancel()

        def stop_now() -> None:
            if self._announce:  # set once ready; before that there may be no pool to halt
                halting.append(asyncio.ensure_future(halt()))
            drain()

        handlers = {
            ANNOUNCE: lambda: self._announce and self._announce(),
            RELOAD: reload,
            DRAIN: drain,
            CLOSED: stop_now,
        }
        threading.Thread(target=self._listen, args=(loop.call_soon_threadsafe, handlers), daemon=True).start()
        with process.on_signal(signal.SIGINT, drain), process.on_signal(signal.SIGTERM, drain):
            try:
                yield
            finally:
                stoppable.clear()
                self._announce = None
                await asyncio.gather(*halting)

    def _listen(self, call: Callable[..., object], handlers: Mapping[bytes, Callable[[], object]]) -> None:
        """Read commands in a thread, so that a worker with a stuck event loop still exits with the supervisor."""
        command = None
        while command != CLOSED:
            try:
                command = self._control.recv(1)
            except OSError:
                command = CLOSED
            with suppress(RuntimeError):  # the loop has closed
                call(handlers[command])
        time.sleep(EXIT_TIMEOUT)
        os._exit(1)


def _send(control: socket.socket, command: bytes) -> None:
    with suppress(OSError):  # the worker has just exited
        control.send(command)
