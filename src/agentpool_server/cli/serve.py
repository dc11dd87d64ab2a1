"""`agentpool serve`: runs the daemon on a port, with or without workers, or one protocol on stdio."""

from __future__ import annotations

import logging
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from socket import socket
from typing import TYPE_CHECKING, Annotated

import typer

from agentpool.errors import InvalidRequest
from agentpool.observability.logs import register_secrets
from agentpool_server.cli import console, loading, process
from agentpool_server.cli.options import Config, Db
from agentpool_server.cli.workers import WorkerProcess, WorkerSupervisor
from agentpool_server.protocols import PACKAGES, STDIO_PROTOCOLS, import_protocol, select_protocols
from agentpool_server.security.local_access import admin_key_path, is_loopback, new_admin_key, read_admin_key

if TYPE_CHECKING:
    from agentpool.pool import AgentPool
    from agentpool_server.shared.web import ProtocolRoutes

logger = logging.getLogger(__name__)

DEFAULT_PORT = 8000

_SINGLE_PROCESS_CLIENTS = {
    "acp": "ACP over plain HTTP",
    "mcp": "MCP clients that shake hands",
    "opencode": "OpenCode's terminal",
}
"""By protocol, the clients whose requests must all reach the same process."""


def serve(
    config: Config,
    protocols: Annotated[
        list[str] | None,
        typer.Option("--protocol", metavar="P", help=f"One of {', '.join(PACKAGES)}; may be repeated. Default: all."),
    ] = None,
    host: Annotated[str, typer.Option("--host", metavar="HOST", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int | None,
        typer.Option("--port", metavar="PORT", min=0, max=65535, help=f"0 picks a free one. Default: {DEFAULT_PORT}."),
    ] = None,
    db: Db = None,
    workers: Annotated[
        int, typer.Option("--workers", metavar="N", min=1, help="How many processes share the port and the database.")
    ] = 1,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Answer other machines, without asking who they are.")
    ] = False,
    local_admin: Annotated[
        bool,
        typer.Option(
            "--local-admin",
            envvar="AGENTPOOL_LOCAL_ADMIN",
            help="Without server.auth, make every caller on loopback an admin. Never behind a proxy or tunnel.",
        ),
    ] = False,
    reload: Annotated[
        bool, typer.Option("--reload", help="Read the manifest again when it changes. SIGHUP does so at any time.")
    ] = False,
    log_level: Annotated[process.LogLevel, typer.Option(help="How much to log on stderr.")] = "info",
    log_format: Annotated[process.LogFormat, typer.Option(help="json gives one object to a line.")] = "text",
) -> None:
    """Serve a manifest's agents and teams.

    With --protocol acp or mcp alone and no --port, it speaks on stdio, as editors expect.
    """
    process.configure_logging(log_level, log_format)
    names = select_protocols(protocols)
    if port is None and len(names) == 1 and names[0] in STDIO_PROTOCOLS:
        if reload:
            raise InvalidRequest("--reload is for a daemon on a port. Add --port, or have the client start it again.")
        if workers > 1:
            raise InvalidRequest("--workers is for a daemon on a port. Add --port.")
        _serve_stdio(config, db, names[0])
        return
    with process.starting_up():
        from agentpool_server import daemon

        if not allow_anonymous:
            _check_exposure(config, host)
    if worker := WorkerProcess.inherited():
        with worker.reserved:
            _serve_network(config, db, names, worker.reserved, allow_anonymous, local_admin, reload, worker)
        return
    with (
        daemon.reserve(host, DEFAULT_PORT if port is None else port) as reserved,
        new_admin_key(daemon.url_of(reserved)),
    ):
        if workers > 1:
            raise typer.Exit(_supervise(config, db, names, reserved, workers))
        _serve_network(config, db, names, reserved, allow_anonymous, local_admin, reload)


def _serve_stdio(config: Path, db: str | None, protocol: str) -> None:
    from agentpool_server.shared import jsonrpc

    wire = jsonrpc.reserve_standard_streams()
    pool = loading.build_pool(config, db)
    with process.starting_up():
        from agentpool_server.app import serve_stdio

        package = import_protocol(protocol)
    process.run(serve_stdio(pool, package.serve_stdio, wire))


def _check_exposure(config: Path, host: str) -> None:
    from agentpool.manifest import load_manifest

    if not (is_loopback(host) or load_manifest(config).server.auth):
        raise InvalidRequest(
            f"On {host!r}, other machines could use your agents. Set `server.auth`, or add --allow-anonymous."
        )


def _supervise(config: Path, db: str | None, protocols: list[str], reserved: socket, count: int) -> int:
    from agentpool.manifest import load_manifest
    from agentpool.store.location import database_for

    if sys.platform == "win32":
        raise InvalidRequest("--workers is not available on Windows. Start daemons on several ports.")
    manifest = load_manifest(config)
    database = database_for(manifest, db)
    if database.location is None:
        raise InvalidRequest("Workers cannot share a database in memory. Name a file or PostgreSQL with --db.")
    rates = manifest.server.rate_limits
    if (rates.per_user or rates.per_agent) and rates.storage == "memory":
        logger.warning("Each worker counts rate limits for itself. To share them, set server.rate_limits.storage.")
    if bound := [what for protocol, what in _SINGLE_PROCESS_CLIENTS.items() if protocol in protocols]:
        logger.warning("These need a daemon without --workers: %s.", "; ".join(bound))
    return process.run(WorkerSupervisor(reserved, count).serve())


def _serve_network(
    config: Path,
    db: str | None,
    protocols: list[str],
    reserved: socket,
    allow_anonymous: bool,
    local_admin: bool,
    watch: bool,
    worker: WorkerProcess | None = None,
) -> None:
    from agentpool_server import daemon
    from agentpool_server.reloader import ManifestReloader

    pool = loading.build_pool(config, db)
    if worker:
        pool.get_context().observer.metrics.worker = worker.number
    with process.starting_up():
        from agentpool_server.app import create_protocol_routes
        from agentpool_server.security.guard import LocalAdminPolicy

        [first] = create_protocol_routes(pool, protocols[:1])

    admin_key = None if pool.manifest.server.auth else read_admin_key(daemon.url_of(reserved))
    if admin_key:
        register_secrets([admin_key])
    elif not (pool.manifest.server.auth or local_admin):
        logger.warning("There is no admin key, since %s cannot be written.", admin_key_path(daemon.url_of(reserved)))

    def load_other_protocols() -> list[ProtocolRoutes]:
        with process.starting_up():
            return [import_protocol(protocol).create_routes(pool.service) for protocol in protocols[1:]]

    def on_ready(routes: Sequence[ProtocolRoutes]) -> None:
        announce = partial(_print_banner, pool, routes, daemon.url_of(reserved), None if local_admin else admin_key)
        if worker:
            worker.report_ready(announce)
        else:
            announce()

    async def work() -> None:
        reloads = ManifestReloader(pool, watch=watch)
        halt = partial(pool.service.runs.drain, 0)
        commands = worker.handling_commands(reloads.request, halt) if worker else nullcontext()
        with process.on_hangup(reloads.request):
            async with commands:
                await daemon.serve(
                    pool,
                    first,
                    partial(process.call_on_large_stack, load_other_protocols),
                    reserved,
                    allow_anonymous=allow_anonymous,
                    local_admins=LocalAdminPolicy(key=admin_key, everyone=local_admin),
                    reloads=reloads,
                    on_ready=on_ready,
                )

    process.run(work())


def _print_banner(pool: AgentPool, routes: Sequence[ProtocolRoutes], url: str, admin_key: str | None) -> None:
    manifest = pool.manifest
    console.print_result(f"Serving {', '.join(pool)} on {url}")
    for protocol_routes in routes:
        for address in protocol_routes.addresses((manifest.server.public_url or url).rstrip("/")):
            console.print_result(f"\n  {address.client}: {address.where}\n    {address.example}")
    if admin_key:
        console.print_result(f"\nCallers need no key. To be an admin, send the one in {admin_key_path(url)}")
        # Only on a terminal, since any other output may be kept as a log.
        if sys.stdout.isatty() and any("/studio" in protocol_routes.prefixes for protocol_routes in routes):
            console.print_result(f"Studio as an admin: {url}/studio/#key={admin_key}")
    console.print_result(
        f"\nDatabase: {pool.get_context().storage.location or 'in memory, so sessions end with this process'}"
    )
    models = {name: agent.model for name, agent in manifest.agents.items() if agent.type == "native"}
    if scripted := [name for name, model in models.items() if model.type == "scripted"]:
        console.print_result(
            f"On the scripted model, which follows rules and is no language model: {', '.join(scripted)}"
        )
