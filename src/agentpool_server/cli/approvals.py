"""`agentpool approvals`"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from agentpool_server.cli import console, loading
from agentpool_server.cli.options import Config, Db, Json, ListByDefault, Workspace

if TYPE_CHECKING:
    from agentpool.interrupts import Answer, Interrupt
    from agentpool.pool import AgentPool
    from agentpool.requests import Caller
    from agentpool.store.database import Database

app = typer.Typer(cls=ListByDefault, no_args_is_help=True, help="List and answer the tool calls that wait.")

ApprovalId = Annotated[str, typer.Argument(metavar="ID", help="The approval's id.")]


@app.command("list")
def list_(config: Config, workspace: Workspace = None, db: Db = None, as_json: Json = False) -> None:
    """List the open approvals, the oldest first (the default)."""
    from agentpool import messages
    from agentpool_server.shared.text_approvals import describe

    approvals = sorted(loading.in_workspaces(config, db, workspace, _open_approvals), key=lambda it: it[1].created_at)
    if as_json:
        shown = ("id", "run_id", "session_id", "node", "tool", "arguments", "created_at", "expires_at")
        items = [{**{key: getattr(a, key) for key in shown}, "workspace": name} for name, a in approvals]
        console.say_json(messages.as_json(items))
    elif not approvals:
        console.note("No approval is open.")
    else:
        rows = [(name, (console.local_time(a.created_at), a.session_id, describe(a))) for name, a in approvals]
        console.say_workspace_table(None, [*rows])


@app.command()
def approve(
    config: Config,
    approval_id: ApprovalId,
    arguments: Annotated[
        str | None, typer.Option(metavar="JSON", help="Run the tool with these instead of the model's.")
    ] = None,
    note: Annotated[str | None, typer.Option(metavar="TEXT", help="Kept with the answer.")] = None,
    for_session: Annotated[
        bool, typer.Option("--for-session", help="Do not ask about this tool again in this session.")
    ] = False,
    db: Db = None,
) -> None:
    """Let the tool run, and follow the run to its next stop."""
    from agentpool.interrupts import Answer
    from agentpool_server.cli.prompts import parse_arguments

    edited = None if arguments is None else parse_arguments(arguments)
    _answer(config, db, approval_id, Answer(approved=True, arguments=edited, note=note, for_session=for_session))


@app.command()
def reject(
    config: Config,
    approval_id: ApprovalId,
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="What the model is told.")] = None,
    db: Db = None,
) -> None:
    """Refuse the tool, and follow the run to its next stop."""
    from agentpool.interrupts import Answer

    _answer(config, db, approval_id, Answer(approved=False, note=reason))


async def _open_approvals(database: Database, caller: Caller) -> list[Interrupt]:
    from agentpool.store.interrupts import open_for

    return await loading.every_page(
        lambda after: database.read(open_for, caller, kind="approval", session_id=None, after=after, limit=500)
    )


def _answer(config: Path, db: str | None, approval_id: str, answer: Answer) -> None:
    streams = sys.stdout.isatty()

    async def answer_and_follow(pool: AgentPool) -> bool:
        from agentpool_server.cli.terminal import TerminalClient

        terminal = TerminalClient(pool, config, db, keyboard=None, streams=streams)
        await terminal.enter_workspace_of(approval_id)
        run, after = await pool.service.runs.answer(terminal.caller, {approval_id: answer})
        return terminal.report(await terminal.follow(run, after))

    if not loading.in_pool(config, db, answer_and_follow):
        raise typer.Exit(1)
