"""Ending tasks: background loops, and time limits that hold even if the user's code catches its cancellation."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import anyio

logger = logging.getLogger(__name__)

T = TypeVar("T")

TOOL_GRACE = 3
"""Seconds that a cancelled tool has to stop."""
NODE_GRACE = 15
"""Seconds that a cancelled node has to stop. An external agent may take 10 to confirm that it has."""

abandoned_tasks: set[asyncio.Task[Any]] = set()
"""Tasks that ignored their cancellation and are still running. Nothing waits for them."""


class Overdue(Exception):
    """The work passed its time limit, and was cancelled."""


@asynccontextmanager
async def in_background(*loops: Coroutine[Any, Any, None]) -> AsyncGenerator[None]:
    """Run each loop in a task while inside this block. Leaving it cancels the tasks and waits for them."""
    tasks = [asyncio.create_task(loop) for loop in loops]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def abandon(task: asyncio.Task[Any], name: str) -> None:
    logger.warning("%s ignores its cancellation, and is left running. It must not catch asyncio.CancelledError.", name)
    abandoned_tasks.add(task)
    task.add_done_callback(abandoned_tasks.discard)


async def run_with_deadline(work: Callable[[], Awaitable[T]], name: str, seconds: float, grace: float) -> T:
    """Run `work` in its own task. At the deadline, or if the caller is cancelled, it has `grace` seconds to stop.

    Raises:
        Overdue: The deadline passed.
    """
    errors: list[BaseException] = []

    async def run() -> Any:
        try:
            return await work()
        except BaseException as error:  # a SystemExit that left a task would stop the event loop
            errors.append(error)

    task = asyncio.create_task(run(), name=name)
    try:
        async with asyncio.timeout(seconds):
            result = await asyncio.shield(task)
    except TimeoutError:
        if await _stop(task, name, grace):
            raise asyncio.CancelledError from None
        raise Overdue from None
    except asyncio.CancelledError:
        await _stop(task, name, grace)
        raise
    if errors:
        raise errors.pop()
    return result


async def stop_other_tasks() -> None:
    """Cancel every task that is left as the event loop ends, and abandon those that do not stop."""
    others = asyncio.all_tasks() - abandoned_tasks - {asyncio.current_task()}
    await asyncio.gather(*(_stop(task, task.get_name(), TOOL_GRACE) for task in others))


async def _stop(task: asyncio.Task[Any], name: str, grace: float) -> bool:
    """Cancel a task and wait for it. Returns whether the caller was cancelled meanwhile."""
    task.cancel()
    loop, was_cancelled = asyncio.get_running_loop(), False
    deadline = loop.time() + grace
    with anyio.CancelScope(shield=True):
        while not task.done() and (left := deadline - loop.time()) > 0:
            try:
                await asyncio.wait([task], timeout=left)
            except asyncio.CancelledError:
                was_cancelled = True
    if not task.done():
        abandon(task, name)
    return was_cancelled
