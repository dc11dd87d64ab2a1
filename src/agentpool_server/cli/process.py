"""Process-level set-up for commands: logging, garbage collection, the event loop, signals and exit."""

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
"""Seconds that `exit_process` waits for threads."""

SHARED_THREADS = 256
"""For file tools, and for libraries such as LangChain. Python's default is 4 more than the number of cores."""

_has_stuck_tasks = threading.Event()


class _EscapingFormatter(TextFormatter):
    def format(self, record: logging.LogRecord) -> str:
        return console.escape_for(sys.stderr, super().format(record))


def configure_logging(level: LogLevel = "warning", log_format: LogFormat = "text") -> None:
    """Set agentpool's log level. Libraries stay at warning or above, since some log request headers."""
    own_level = logging.getLevelNamesMapping()[level.upper()]
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if log_format == "json" else _EscapingFormatter())
    logging.basicConfig(handlers=[handler], level=max(own_level, logging.WARNING), force=True)
    logging.captureWarnings(log_format == "json")  # or they would be the only lines that are not JSON
    for package in ("agentpool", "agentpool_server"):
        logging.getLogger(package).setLevel(own_level)


@contextmanager
def starting_up() -> Generator[None]:
    """Suspend garbage collection during start-up, then freeze the objects created, which live until exit."""
    # pydantic-ai imports httpx, whose own CLI module would load rich and Pygments. This makes that import fail.
    sys.modules.setdefault("httpx._main", cast(ModuleType, None))
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(20_000, 20, 20)
        gc.enable()


def call_on_large_stack(work: Callable[[], T]) -> T:
    """Call `work` above a very large frame, so that CPython allocates its frame stack in one large chunk.

    Otherwise CPython maps and unmaps 16 KiB whenever a call crosses a chunk's end: 30,000 times in a daemon's imports.
    """
    return work()


call_on_large_stack.__code__ = call_on_large_stack.__code__.replace(co_stacksize=2**16)


class _NonBlockingExecutor(ThreadPoolExecutor):
    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Do not block the event loop's shutdown. `exit_process` decides how long to wait for threads."""
        super().shutdown(wait=False, cancel_futures=cancel_futures)


def run(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on a new event loop. Each SIGINT or SIGTERM cancels it."""
    import asyncio

    from anyio.to_thread import current_default_thread_limiter

    from agentpool.cancellation import abandoned_tasks, stop_other_tasks

    async def run_cancellable() -> T:
        asyncio.get_running_loop().set_default_executor(_NonBlockingExecutor(SHARED_THREADS))
        # Bedrock's SDK holds one of anyio's threads while it waits, so 40 slow responses would delay all others.
        current_default_thread_limiter().total_tokens = float("inf")
        task = asyncio.create_task(work)
        with on_signal(signal.SIGINT, task.cancel), on_signal(signal.SIGTERM, task.cancel):
            try:
                return await task
            except asyncio.CancelledError:
                raise RunError("Interrupted.", "cancelled") from None
            finally:
                await stop_other_tasks()

    if sys.platform == "win32":
        runner = asyncio.Runner()
    else:
        import uvloop

        runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
    try:
        return runner.run(run_cancellable())
    finally:
        if abandoned_tasks:  # closing the loop would wait for them
            _has_stuck_tasks.set()
        else:
            runner.close()


@contextmanager
def on_signal(number: signal.Signals, callback: Callable[[], object]) -> Generator[None]:
    """During the block, handle a signal by scheduling `callback` on the running event loop."""
    import asyncio

    loop = asyncio.get_running_loop()
    previous = signal.signal(number, lambda _number, _frame: loop.call_soon_threadsafe(callback))
    try:
        yield
    finally:
        signal.signal(number, previous)


def on_hangup(callback: Callable[[], object]) -> AbstractContextManager[None]:
    return nullcontext() if sys.platform == "win32" else on_signal(signal.SIGHUP, callback)


def exit_process(status: int) -> NoReturn:
    """Exit, even if a cancelled run's tool is still running in a thread, which Python would wait for forever."""

    def force_exit() -> None:
        if any(not thread.daemon and thread is not threading.main_thread() for thread in threading.enumerate()):
            console.print_note("Leaving without waiting for a thread that is still at work, such as a tool's.")
            sys.stdout.flush()
            os._exit(status)

    if _has_stuck_tasks.is_set():  # Python would resume them as it exits
        sys.stdout.flush()
        os._exit(status)
    watchdog = threading.Timer(THREAD_GRACE, force_exit)
    watchdog.daemon = True
    watchdog.start()
    sys.exit(status)
