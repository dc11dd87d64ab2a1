"""Runs a pool behind uvicorn, and shuts down gracefully."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Generator, Sequence
from contextlib import AsyncExitStack, closing, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import uvicorn

from agentpool import open_files
from agentpool.cancellation import in_background
from agentpool.errors import Unavailable
from agentpool_server.connections import ConnectionLimits, LimitedHttpProtocol

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from agentpool.pool import AgentPool
    from agentpool_server.reloader import ManifestReloader
    from agentpool_server.security.guard import LocalAdminPolicy
    from agentpool_server.shared.web import ProtocolRoutes

logger = logging.getLogger(__name__)

KEEP_ALIVE = 75
"""Seconds. Longer than clients and proxies keep idle connections, so a close never races with a new request."""

BACKLOG = 4096
SPARE_SOCKETS = 32
"""For probes and refusals, when clients have all the files that are meant for them."""
OUTAGE_CHECK_INTERVAL = 0.2

CLOSE_TIMEOUT = 5
"""Seconds that responses have to reach their clients after the runs have stopped."""


@contextmanager
def reserve(host: str, port: int) -> Generator[socket.socket]:
    """Bind an address without listening on it, so that no client connects before the pool is ready."""
    with _listen_errors(host, port):
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda info: info[0] != socket.AF_INET)
        reserved = socket.socket(family, kind, protocol)
    with closing(reserved):
        with _listen_errors(host, port):
            if os.name == "posix":  # on Windows it would let two servers share the port
                reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(address)
        yield reserved


def url_of(reserved: socket.socket) -> str:
    """Return the URL at which a client on this machine reaches the daemon."""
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
    """Serve until cancelled, then drain the runs with the port still open. A second cancellation stops them at once.

    The port opens for the `first` protocol. The others then load in a thread.
    """
    from agentpool_server.app import StartupApp, serving, waiting_app  # slow to import, and would delay `reserve`

    app = StartupApp(pool, first, allow_anonymous=allow_anonymous, local_admins=local_admins)
    limits = _connection_limits(pool)
    server = _create_server(app, pool, limits)
    async with in_background(limits.enforce_deadlines()), AsyncExitStack() as lifespans:
        async with in_background(_serve_during_outage(waiting_app(pool), pool, limits, reserved)):
            await lifespans.enter_async_context(serving(pool, [first], url_of(reserved)))
        _listen(reserved)
        server_task = asyncio.create_task(server.serve([reserved]))
        reload_task = asyncio.create_task(reloads.serve())
        try:
            with suppress(asyncio.CancelledError):
                others = await asyncio.to_thread(load_others)
                for routes in others:
                    await lifespans.enter_async_context(routes.lifespan())
                on_ready([first, *others])
                app.complete(others)
                await asyncio.shield(server_task)
            app.abort()
            reload_task.cancel()
            await _drain(pool)
        finally:
            app.abort()
            reload_task.cancel()
            server.should_exit = True
            await asyncio.wait([reload_task])
            await server_task


async def _serve_during_outage(
    app: ASGIApp, pool: AgentPool, limits: ConnectionLimits, reserved: socket.socket
) -> None:
    """Open the port early if the database keeps the pool from starting, so that probes learn why."""
    while not pool.get_context().storage.outage:  # noqa: ASYNC110
        await asyncio.sleep(OUTAGE_CHECK_INTERVAL)
    _listen(reserved)
    server = _create_server(app, pool, limits)
    server_task = asyncio.create_task(server.serve([reserved.dup()]))  # a server closes its socket
    try:
        await asyncio.shield(server_task)
    finally:
        server.should_exit = True
        await server_task


def _listen(reserved: socket.socket) -> None:
    with _listen_errors(*reserved.getsockname()[:2]):
        reserved.listen(BACKLOG)


def _create_server(app: ASGIApp, pool: AgentPool, limits: ConnectionLimits) -> uvicorn.Server:
    protocol: Any = partial(LimitedHttpProtocol, limits=limits)
    config = uvicorn.Config(
        app,
        http=protocol,
        backlog=BACKLOG,
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        ws_max_size=2 * pool.manifest.server.max_body_size,  # a message just over the limit still gets an error
        timeout_keep_alive=KEEP_ALIVE,
        timeout_graceful_shutdown=CLOSE_TIMEOUT,
    )
    config.load()
    return _Server(config)


def _connection_limits(pool: AgentPool) -> ConnectionLimits:
    """Raise the limit on open files, and leave enough of them for the runs."""
    files, server, limits = open_files.raise_limit(), pool.manifest.server, pool.manifest.limits
    if (runs := open_files.max_runs(limits.concurrent_runs, limits.queued_runs)) < limits.concurrent_runs:
        advice = "Raise it with `ulimit -Hn`, or with LimitNOFILE in systemd."
        logger.warning("The limit of %d open files allows %d active runs, and more are queued. %s", files, runs, advice)
    room = open_files.max_connections(runs)
    return ConnectionLimits(server.request_timeout, min(server.max_connections, room), room + SPARE_SOCKETS)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Generator[None]:
        """Install no signal handlers: uvicorn's would close the port before the runs have drained."""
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
def _listen_errors(host: str, port: int) -> Generator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise Unavailable(f"Cannot listen on {host}:{port}: {reason}. Choose another --port or --host.") from None
