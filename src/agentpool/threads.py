"""Threads for the user's synchronous functions. Each function has its own limit, so a slow one delays no other."""

from __future__ import annotations

import asyncio
import inspect
import logging
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, ParamSpec, TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")
P = ParamSpec("P")

DEFAULT_THREAD_LIMIT = 100
thread_limit: ContextVar[int] = ContextVar("thread_limit", default=DEFAULT_THREAD_LIMIT)
"""Set to `limits.threads_per_function` in the task of a run."""

_Call = tuple[Future[Any], Callable[[], Any]]

_threads = ThreadPoolExecutor(sys.maxsize, "function")
_lock = threading.Lock()
_busy: dict[str, int] = {}
"""By function, how many threads it has."""
_waiting: dict[str, deque[_Call]] = {}


class FunctionExecutor(Executor):
    """Runs the calls of one function. A call that its caller has given up keeps its thread until it returns."""

    def __init__(self, name: str) -> None:
        self._name = name

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        name, limit, future = self._name, thread_limit.get(), Future[T]()
        call = future, partial(fn, *args, **kwargs)
        with _lock:
            if _busy.get(name, 0) < limit:
                _busy[name] = _busy.get(name, 0) + 1
            else:
                if name not in _waiting:
                    logger.warning("%s has all %d threads of limits.threads_per_function, so calls wait", name, limit)
                waiting = _waiting.setdefault(name, deque())
                while waiting and waiting[0][0].cancelled():
                    waiting.popleft()
                waiting.append(call)
                return future
        try:
            _threads.submit(self._work, call)
        except RuntimeError:  # no thread can be started. The work stays queued, and must not run the call later.
            future.cancel()
            raise
        return future

    def _work(self, call: _Call | None) -> None:
        while call:
            _run(*call)
            with _lock:
                if not (call := waiting.popleft() if (waiting := _waiting.get(self._name)) else None):
                    _waiting.pop(self._name, None)
                    if remaining := _busy.pop(self._name) - 1:
                        _busy[self._name] = remaining


def _run(future: Future[Any], function: Callable[[], Any]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        try:
            future.set_result(function())
        except StopIteration as error:  # an asyncio future cannot hold it, and would never finish
            raise RuntimeError("The function raised StopIteration.") from error
    except BaseException as error:
        future.set_exception(error)


def run_in_thread(name: str, function: Callable[[], T]) -> asyncio.Future[T]:
    """Call a function in one of the threads of `name`, with the current context."""
    return asyncio.wrap_future(FunctionExecutor(name).submit(copy_context().run, function))


async def call_sync_or_async(name: str, function: Callable[..., Any], *args: Any) -> Any:
    """Call a user's function, in one of the threads of `name` if it is synchronous, and await what it returns."""
    call = partial(function, *args)
    result = call() if inspect.iscoroutinefunction(function) else await run_in_thread(name, call)
    return await result if inspect.isawaitable(result) else result
