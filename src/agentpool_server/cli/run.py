"""`agentpool run`"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from agentpool_server.cli import console, loading
from agentpool_server.cli.options import Config, Db, Json, Name, Session

if TYPE_CHECKING:
    from agentpool.pool import AgentPool
    from agentpool.store import Run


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
        from agentpool_server.cli.keyboard import LineReader
        from agentpool_server.cli.terminal import TerminalClient

        keyboard = LineReader() if sys.stdin.isatty() and sys.stderr.isatty() else None
        terminal = TerminalClient(pool, config, db, keyboard=keyboard, streams=streams)
        await terminal.enter_workspace_of(session)
        started = await terminal.submit(pool.nodes_for(terminal.caller)[name].name, prompt, session)
        stop = await terminal.follow(started)
        if as_json:
            console.say_json(_outcome(await pool.runner.get(terminal.caller, started.id)))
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
