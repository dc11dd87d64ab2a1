"""Runs a pool behind uvicorn, and takes it down without cutting off what is under way."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Generator, Sequence
from contextlib import AsyncExitStack, closing, contextmanager, suppress
from typing import TYPE_CHECKING

import uvicorn

from agentpool.errors import Unavailable

if TYPE_CHECKING:
    from agentpool.pool import AgentPool
    from agentpool_server.reloader import ManifestReloader
    from agentpool_server.security.guard import LocalAdminPolicy
    from agentpool_server.shared.web import ProtocolRoutes

logger = logging.getLogger(__name__)

KEEP_ALIVE = 75
"""Longer than clients and proxies keep an idle connection, so that none is closed under a new request."""

CLOSE_TIMEOUT = 5
"""How long responses get to reach their clients once the runs have stopped."""


@contextmanager
def reserve(host: str, port: int) -> Generator[socket.socket]:
    """Bind an address without listening on it, so that no client gets in before the pool is ready."""
    with _explaining(host, port):
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda info: info[0] != socket.AF_INET)
        reserved = socket.socket(family, kind, protocol)
    with closing(reserved):
        with _explaining(host, port):
            if os.name == "posix":  # on Windows it would let two servers share the port
                reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(address)
        yield reserved


def url_of(reserved: socket.socket) -> str:
    """Where a client on this machine finds the daemon."""
    bound, port = reserved.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound, str(bound))
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def serve(
    pool: AgentPool,
    first: ProtocolRoutes,
    load_others: Callable[[], Sequence[ProtocolRoutes]],
    reserved: socket.socket,
    *,
    allow_anonymous: bool,
    local_admins: LocalAdminPolicy,
    reloads: ManifestReloader,
    on_ready: Callable[[Sequence[ProtocolRoutes]], None],
) -> None:
    """Serve until cancelled, then drain while the port still answers. A second cancellation cuts that short.

    The port opens for the `first` front. The others, whose SDKs take seconds to import, then load in a thread.
    """
    from agentpool_server.app import StartupApp, serving  # slow, and `reserve` must not wait for it

    app = StartupApp(pool, first, allow_anonymous=allow_anonymous, local_admins=local_admins)
    config = uvicorn.Config(
        app,
        http="httptools",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        ws_max_size=2 * pool.manifest.server.max_body_size,  # so that a message just over the limit can be told so
        timeout_keep_alive=KEEP_ALIVE,
        timeout_graceful_shutdown=CLOSE_TIMEOUT,
    )
    config.load()
    server = _Server(config)
    async with serving(pool, [first]), AsyncExitStack() as lifespans:
        with _explaining(*reserved.getsockname()[:2]):
            reserved.listen(config.backlog)
        answering = asyncio.create_task(server.serve([reserved]))
        reloading = asyncio.create_task(reloads.serve())
        try:
            with suppress(asyncio.CancelledError):
                others = await asyncio.to_thread(load_others)
                for front in others:
                    await lifespans.enter_async_context(front.lifespan())
                on_ready([first, *others])
                app.complete(others)
                await asyncio.shield(answering)
            app.give_up()
            reloading.cancel()
            await _drain(pool)
        finally:
            app.give_up()
            reloading.cancel()
            server.should_exit = True
            await asyncio.wait([reloading])
            await answering


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Generator[None]:
        """Leave them alone: uvicorn would close the port before the runs have drained."""
        yield


async def _drain(pool: AgentPool) -> None:
    grace = pool.manifest.server.drain_timeout
    logger.info("Stopping. Runs have %g s to finish; a second signal stops them now.", grace)
    draining = asyncio.create_task(pool.service.runs.drain(grace))
    try:
        await asyncio.shield(draining)
    except asyncio.CancelledError:
        await asyncio.create_task(pool.service.runs.drain(0))
        await draining


@contextmanager
def _explaining(host: str, port: int) -> Generator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise Unavailable(f"Cannot listen on {host}:{port}: {reason}. Choose another --port or --host.") from None
