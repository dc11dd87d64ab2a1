"""Work for an external agent that outlasts the turn which began it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from typing import Any

from agentpool.events import Event
from agentpool.nodes.turn import Turn
from agentpool.store import Cursor


class BackgroundTasks(set[asyncio.Task[None]]):
    """The tasks that have not finished."""

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self.add(task := asyncio.create_task(work))
        task.add_done_callback(self.discard)
        return task


def later_events(turn: Turn) -> AsyncGenerator[Event]:
    """Those of the turn's run from now to its ending, in any process. It raises `Unavailable` at shutdown."""
    runner, run, here = turn.run.host.runner, turn.run.log.run, Cursor(turn.run_id, turn.run.log.position)

    async def follow() -> AsyncGenerator[Event]:
        async with aclosing(runner.follow(run, here)) as batches:
            async for batch in batches:
                for record in batch:
                    yield record.event

    return follow()
