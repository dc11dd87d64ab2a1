"""Waiting for what a run says next."""

from __future__ import annotations

from contextlib import aclosing

from agentpool.events import Ending, RunWaiting
from agentpool.messages import Reply
from agentpool.nodes.host import RunService
from agentpool.nodes.node import reply_of
from agentpool.store import Cursor, Run


async def reply_to(runner: RunService, run: Run, after: Cursor | None = None) -> Reply:
    """Follow a run until it ends or waits. Raises as `MessageNode.run` does."""
    async with aclosing(runner.follow(run, after)) as batches:
        async for batch in batches:
            for _, _, event in batch:
                if isinstance(event, Ending | RunWaiting):
                    return reply_of(event)
    return reply_of(None)
