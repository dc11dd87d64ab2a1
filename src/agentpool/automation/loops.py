"""Work that goes round for as long as a daemon serves."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from agentpool.errors import Unavailable

logger = logging.getLogger(__name__)

IDLE = 5
"""Seconds between looks for work that another process has left behind."""
AFTER_FAILURE = 2


async def keep_doing(task: str, round: Callable[[], Awaitable[float]], news: asyncio.Event | None = None) -> None:
    """Each round says how many seconds may pass until the next, unless there is news."""
    news = news or asyncio.Event()
    while True:
        news.clear()
        try:
            pause = await round()
        except Exception as error:  # without this loop, the work would never be done again
            if not isinstance(error, Unavailable):  # which the runner reports
                logger.exception("Cannot %s", task)
            pause = AFTER_FAILURE
        with suppress(TimeoutError):
            async with asyncio.timeout(pause):
                await news.wait()
