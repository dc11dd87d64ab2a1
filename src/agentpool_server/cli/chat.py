"""`agentpool chat`"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from agentpool_server.cli import loading
from agentpool_server.cli.options import Config, Db, Session

if TYPE_CHECKING:
    from agentpool.pool import AgentPool


def chat(
    config: Config,
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Default: the session's agent, or the manifest's default.")
    ] = None,
    session: Session = None,
    db: Db = None,
) -> None:
    """Talk to an agent or team in the terminal."""

    async def talk(pool: AgentPool) -> bool:
        from agentpool_server.cli.conversation import ChatLoop

        return await ChatLoop(pool, config, db, name).hold(session)

    if not loading.in_pool(config, db, talk):
        raise typer.Exit(1)
