"""`agentpool serve`"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from agentpool.errors import InvalidRequest
from agentpool_server.cli import console, loading, process
from agentpool_server.cli.options import Config, Db
from agentpool_server.protocols import ON_STDIO, PACKAGES, chosen, package_of

if TYPE_CHECKING:
    from agentpool.pool import AgentPool
    from agentpool_server.web import Front

DEFAULT_PORT = 8000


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
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Answer other machines, without asking who they are.")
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
    names = chosen(protocols)
    if port is None and len(names) == 1 and names[0] in ON_STDIO:
        if reload:
            raise InvalidRequest("--reload is for a daemon on a port. Add --port, or have the client start it again.")
        _serve_stdio(config, db, names[0])
    else:
        _serve_network(config, db, names, host, DEFAULT_PORT if port is None else port, allow_anonymous, reload)


def _serve_stdio(config: Path, db: str | None, protocol: str) -> None:
    from agentpool_server import stdio

    wire = stdio.take_wire()
    pool = loading.build_pool(config, db)
    with process.starting_up():
        package = package_of(protocol)
    process.run(stdio.serve(pool, package, wire))


def _serve_network(
    config: Path, db: str | None, protocols: list[str], host: str, port: int, allow_anonymous: bool, watch: bool
) -> None:
    from agentpool.manifest import load_manifest
    from agentpool_server import daemon
    from agentpool_server.reloads import Reloads
    from agentpool_server.security.addresses import is_loopback

    if not (allow_anonymous or is_loopback(host) or load_manifest(config).server.auth):
        raise InvalidRequest(
            f"On {host!r}, other machines could use your agents. Set `server.auth`, or add --allow-anonymous."
        )
    with daemon.reserve(host, port) as reserved:
        pool = loading.build_pool(config, db)
        with process.starting_up():
            from agentpool_server.app import create_fronts

            [first] = create_fronts(pool, protocols[:1])

        def load_others() -> list[Front]:
            with process.starting_up():
                return [package_of(protocol).create_front(pool) for protocol in protocols[1:]]

        def announce(fronts: Sequence[Front]) -> None:
            _announce(pool, fronts, daemon.url_of(reserved))

        async def work() -> None:
            reloads = Reloads(pool, watch=watch, on_reload=lambda: process.keep_out_of_log(pool.manifest.secrets))
            with process.on_hangup(reloads.ask):
                await daemon.serve(
                    pool,
                    first,
                    load_others,
                    reserved,
                    allow_anonymous=allow_anonymous,
                    reloads=reloads,
                    on_ready=announce,
                )

        process.run(work())


def _announce(pool: AgentPool, fronts: Sequence[Front], url: str) -> None:
    manifest = pool.manifest
    console.say(f"Serving {', '.join(pool)} on {url}")
    for front in fronts:
        for address in front.addresses((manifest.server.public_url or url).rstrip("/")):
            console.say(f"\n  {address.client}: {address.where}\n    {address.example}")
    console.say(f"\nDatabase: {pool.get_context().storage.location or 'in memory, so sessions end with this process'}")
    models = {name: agent.model for name, agent in manifest.agents.items() if agent.type == "native"}
    if scripted := [name for name, model in models.items() if model.type == "scripted"]:
        console.say(f"On the scripted model, which follows rules and is no language model: {', '.join(scripted)}")
