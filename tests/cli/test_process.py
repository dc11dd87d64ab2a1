"""The event loop that commands run on."""

import asyncio
import threading

import anyio

from agentpool_server.cli import process
from tests.support.daemon import DEADLINE


def test_many_blocked_threads_of_anyio_leave_room_for_another():
    """Bedrock's SDK blocks one such thread for each response, and anyio's default is 40."""
    blocked, released = 50, threading.Event()

    async def block_and_release():
        waits = [asyncio.create_task(anyio.to_thread.run_sync(released.wait, DEADLINE)) for _ in range(blocked)]
        await asyncio.create_task(anyio.to_thread.run_sync(released.set))
        return await asyncio.gather(*waits)

    assert process.run(block_and_release()) == [True] * blocked
