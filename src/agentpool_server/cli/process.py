"""What a command does to its process: logging, the garbage collector, the event loop, signals and its exit."""

from __future__ import annotations

import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType
from typing import Any, Literal, NoReturn, TypeVar, cast

from agentpool.errors import RunError
from agentpool.observability.logs import JsonFormatter, TextFormatter
from agentpool_server.cli import console

T = TypeVar("T")

LogLevel = Literal["debug", "info", "warning", "error"]
LogFormat = Literal["text", "json"]

THREAD_GRACE = 2
"""How long the exit waits for threads."""


class _Formatter(TextFormatter):
    def format(self, record: logging.LogRecord) -> str:
        return console.fit_for(sys.stderr, super().format(record))


def configure_logging(level: LogLevel = "warning", log_format: LogFormat = "text") -> None:
    """Libraries stay at warnings: below that they log every request, some with its headers."""
    ours = logging.getLevelNamesMapping()[level.upper()]
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if log_format == "json" else _Formatter())
    logging.basicConfig(handlers=[handler], level=max(ours, logging.WARNING), force=True)
    logging.captureWarnings(log_format == "json")  # or they would be the only lines that are not JSON
    for package in ("agentpool", "agentpool_server"):
        logging.getLogger(package).setLevel(ours)


@contextmanager
def starting_up() -> Generator[None]:
    """What start-up allocates stays for good, so the collector need not look at it, now or later."""
    # pydantic-ai imports httpx, which loads rich and Pygments for a command of its own unless that fails.
    sys.modules.setdefault("httpx._main", cast(ModuleType, None))
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(20_000, 20, 20)
        gc.enable()


def on_roomy_stack(work: Callable[[], T]) -> T:
    """Call `work` above a frame so large that CPython allocates its stack in one piece, with room to spare.

    Otherwise it maps and unmaps 16 KiB whenever a call crosses the end of a piece: 30,000 times in a daemon's imports.
    """
    return work()


on_roomy_stack.__code__ = on_roomy_stack.__code__.replace(co_stacksize=2**16)


class _Executor(ThreadPoolExecutor):
    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Never hold up the closing of the event loop: `leave` decides how long threads get."""
        super().shutdown(wait=False, cancel_futures=cancel_futures)


def run(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on a new event loop. Each SIGINT or SIGTERM cancels it."""
    import asyncio

    async def stoppable() -> T:
        asyncio.get_running_loop().set_default_executor(_Executor())
        task = asyncio.create_task(work)
        with on_signal(signal.SIGINT, task.cancel), on_signal(signal.SIGTERM, task.cancel):
            try:
                return await task
            except asyncio.CancelledError:
                raise RunError("Interrupted.", "cancelled") from None

    if sys.platform == "win32":
        return asyncio.run(stoppable())
    import uvloop

    return uvloop.run(stoppable())


@contextmanager
def on_signal(number: signal.Signals, callback: Callable[[], object]) -> Generator[None]:
    """Have the running event loop call back for a signal, in place of whatever handled it before."""
    import asyncio

    loop = asyncio.get_running_loop()
    previous = signal.signal(number, lambda _number, _frame: loop.call_soon_threadsafe(callback))
    try:
        yield
    finally:
        signal.signal(number, previous)


def on_hangup(callback: Callable[[], object]) -> AbstractContextManager[None]:
    return nullcontext() if sys.platform == "win32" else on_signal(signal.SIGHUP, callback)


def leave(status: int) -> NoReturn:
    """Exit, even if a cancelled run's tool still works in its thread, which Python would wait for without end."""

    def give_up() -> None:
        if any(not thread.daemon and thread is not threading.main_thread() for thread in threading.enumerate()):
            console.note("Leaving without waiting for a thread that is still at work, such as a tool's.")
            sys.stdout.flush()
            os._exit(status)

    watchdog = threading.Timer(THREAD_GRACE, give_up)
    watchdog.daemon = True
    watchdog.start()
    sys.exit(status)
