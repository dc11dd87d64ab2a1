"""An endpoint that starts at its first request."""

import asyncio
import threading
from contextlib import asynccontextmanager, nullcontext

import pytest

from agentpool.errors import Unavailable
from agentpool_server.shared.lazy import LazyEndpoint
from tests.support.daemon import DEADLINE


async def test_callers_share_one_start_which_outlasts_the_first_and_blocks_no_one():
    steps, importing, imported = [], threading.Event(), threading.Event()

    @asynccontextmanager
    async def serve():
        steps.append("started")
        try:
            yield "app"
        finally:
            steps.append("stopped")

    def prepare():
        importing.set()
        assert imported.wait(DEADLINE)
        return serve()

    endpoint = LazyEndpoint(prepare)
    async with endpoint.lifespan():
        first, *others = [asyncio.create_task(endpoint.load()) for _ in range(3)]
        assert await asyncio.to_thread(importing.wait, DEADLINE)
        first.cancel()
        imported.set()
        assert await asyncio.gather(*others) == ["app", "app"]
    assert steps == ["started", "stopped"]
    with pytest.raises(Unavailable):
        await endpoint.load()


async def test_a_start_that_fails_is_tried_again():
    errors = [OSError("Too many open files")]

    def prepare():
        if errors:
            raise errors.pop()
        return nullcontext("app")

    endpoint = LazyEndpoint(prepare)
    async with endpoint.lifespan():
        with pytest.raises(OSError, match="open files"):
            await endpoint.load()
        assert await endpoint.load() == "app"
