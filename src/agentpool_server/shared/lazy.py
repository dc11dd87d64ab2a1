"""Endpoints of the protocols whose SDKs are imported at their first request, and not with the daemon."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from typing import Generic, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from agentpool.errors import Unavailable

AppT = TypeVar("AppT", bound=ASGIApp)

Handler = Callable[[Request], Awaitable[Response]]


def lazy_handler(load: Callable[[], Handler]) -> Handler:
    """A handler that first calls `load` for the real one. That runs in a thread, so other requests go on."""
    handler: Handler | None = None

    async def handle(request: Request) -> Response:
        nonlocal handler
        handler = handler or await asyncio.to_thread(load)
        return await handler(request)

    return handle


class LazyEndpoint(Generic[AppT]):
    """An ASGI app that starts the real one when it is first needed. A start that fails is tried again the next time.

    `prepare` imports the SDK and returns the real app's lifespan. It runs in a thread, so other requests go on.
    """

    def __init__(self, prepare: Callable[[], AbstractAsyncContextManager[AppT]]) -> None:
        self._prepare = prepare
        self._app: AppT | None = None
        self._waiters: asyncio.Queue[asyncio.Future[AppT]] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (await self.load())(scope, receive, send)

    async def load(self) -> AppT:
        if self._app is not None:
            return self._app
        if self._waiters is None:
            raise Unavailable("The app's lifespan has not started, or has ended.")
        self._waiters.put_nowait(waiter := asyncio.get_running_loop().create_future())
        return await waiter

    @asynccontextmanager
    async def lifespan(self) -> AsyncGenerator[None]:
        self._waiters = waiters = asyncio.Queue[asyncio.Future[AppT]]()
        # A task of its own: the app's lifespan must not have the context of a request, nor end with one.
        serving = asyncio.create_task(self._serve(waiters))
        try:
            yield
        finally:
            self._app = self._waiters = None
            serving.cancel()
            with suppress(asyncio.CancelledError):
                await serving
            while not waiters.empty():
                waiters.get_nowait().cancel()

    async def _serve(self, waiters: asyncio.Queue[asyncio.Future[AppT]]) -> None:
        async with AsyncExitStack() as stack:
            while True:
                waiter = await waiters.get()
                try:
                    if self._app is None:
                        self._app = await stack.enter_async_context(await asyncio.to_thread(self._prepare))
                    if not waiter.done():
                        waiter.set_result(self._app)
                except Exception as error:
                    if not waiter.done():
                        waiter.set_exception(error)
                finally:
                    waiter.cancel()  # no effect unless the server is stopping
