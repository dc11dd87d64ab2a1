"""The loops that background work runs in for as long as a daemon serves."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress

from agentpool.bus import EventBus
from agentpool.errors import Unavailable

logger = logging.getLogger(__name__)

IDLE_INTERVAL = 5
"""Seconds between polls for work that another process has left behind."""
RETRY_DELAY = 2


async def poll_forever(task: str, poll: Callable[[], Awaitable[float]], wakeup: asyncio.Event | None = None) -> None:
    """Call `poll` again after the number of seconds that it returns, or as soon as `wakeup` is set.

    `task` completes the log message "Cannot ...".
    """
    wakeup = wakeup or asyncio.Event()
    while True:
        wakeup.clear()
        try:
            delay = await poll()
        except Exception as error:  # if the loop ended, the work would never be done again
            if not isinstance(error, Unavailable):  # the runner reports outages
                logger.exception("Cannot %s", task)
            delay = RETRY_DELAY
        with suppress(TimeoutError):
            async with asyncio.timeout(delay):
                await wakeup.wait()


async def wake_on_interrupts(bus: EventBus, wake: Callable[[], None]) -> None:
    """Call `wake` whenever an interrupt opens or closes, until the pool stops."""
    with suppress(Unavailable):
        async with aclosing(bus.follow_interrupt_changes()) as changes:
            async for _ in changes:
                wake()
