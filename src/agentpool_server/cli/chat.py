"""`agentpool chat`"""

from __future__ import annotations

from typing import Annotated

import typer

from agentpool_server.cli import loading, process
from agentpool_server.cli.options import Config, Db, Session


def chat(
    config: Config,
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Default: the session's agent, or the manifest's default.")
    ] = None,
    session: Session = None,
    db: Db = None,
) -> None:
    """Talk to an agent or team in the terminal."""
    pool = loading.build_pool(config, db)

    from agentpool_server.cli.conversation import Conversation

    async def talk() -> bool:
        async with pool:
            return await Conversation(pool, config, db, name).hold(session)

    if not process.run(talk()):
        raise typer.Exit(1)
