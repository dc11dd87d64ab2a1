"""`agentpool run`

`agentpool chat`
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from agentpool_server.cli import console, loading
from agentpool_server.cli.options import Config, Db, Json, Name, Session

if TYPE_CHECKING:
    from agentpool.pool import AgentPool
    from agentpool.records import Run


def run(
    config: Config,
    name: Name,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="What to ask. With -, it is read from stdin.")],
    session: Session = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Ask once, and print the answer."""
    streams = sys.stdout.isatty() and not as_json  # a pipe gets the final answer and nothing else
    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode(sys.stdin.encoding, "replace")

    async def ask(pool: AgentPool) -> bool:
        from agentpool_server.cli.prompts import LineReader
        from agentpool_server.cli.terminal import TerminalClient

        keyboard = LineReader() if sys.stdin.isatty() and sys.stderr.isatty() else None
        terminal = TerminalClient(pool, config, db, keyboard=keyboard, streams=streams)
        await terminal.enter_workspace_of(session)
        started = await terminal.submit(pool.nodes_for(terminal.caller)[name].name, prompt, session)
        stop = await terminal.follow(started)
        if as_json:
            console.say_json(_outcome(await pool.service.runs.get(terminal.caller, started.id)))
        return terminal.report(stop, with_answer=not as_json)

    if not loading.in_pool(config, db, ask):
        raise typer.Exit(1)


def _outcome(run: Run) -> object:
    from agentpool.messages import as_json

    approvals = (asked for asked in run.interrupts if asked.kind == "approval")
    return as_json(
        {
            "run_id": run.id,
            "session_id": run.session_id,
            "agent": run.node,
            "status": run.status,
            "output": run.reply and run.reply.content,
            "stop_reason": run.reply and run.reply.stop_reason,
            "usage": run.usage,
            "error": run.error,
            "approvals": [{"id": a.id, "tool": a.tool, "arguments": a.arguments} for a in approvals],
        }
    )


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
