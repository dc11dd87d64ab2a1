"""The commands that start or resume a run in the terminal: `run`, `chat` and `approvals`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from agentpool.decoding import decode_text
from agentpool.errors import InvalidRequest, Unavailable
from agentpool_server.cli import console, loading
from agentpool_server.cli.options import Config, Db, Json, ListByDefault, Name, Session, Workspace

if TYPE_CHECKING:
    from agentpool.interrupts import Answer, Interrupt
    from agentpool.messages import File
    from agentpool.pool import AgentPool
    from agentpool.records import Run
    from agentpool.requests import Caller
    from agentpool.store.database import Database


approvals_app = typer.Typer(cls=ListByDefault, no_args_is_help=True, help="List and answer the tool calls that wait.")
ApprovalId = Annotated[str, typer.Argument(metavar="ID", help="The approval's id.")]


def run(
    config: Config,
    name: Name,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="What to ask. With -, it is read from stdin.")],
    session: Session = None,
    save_to: Annotated[
        Path | None, typer.Option(metavar="FOLDER", file_okay=False, help="Save the answer's files here.")
    ] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Ask once, and print the answer."""
    streams = sys.stdout.isatty() and not as_json  # a pipe gets the final answer and nothing else
    if prompt == "-":
        prompt = _read_stdin()

    async def ask(pool: AgentPool) -> bool:
        from agentpool_server.cli.terminal import LineReader, TerminalClient

        keyboard = LineReader() if sys.stdin.isatty() and sys.stderr.isatty() else None
        terminal = TerminalClient(pool, config, db, keyboard=keyboard, streams=streams)
        await terminal.enter_workspace_of(session)
        started = await terminal.submit(pool.nodes_for(terminal.caller)[name].name, prompt, session)
        stop = await terminal.follow(started)
        if as_json:
            console.print_json(_run_record(await pool.service.runs.get(terminal.caller, started.id)))
        is_answered = terminal.report(stop, with_answer=not as_json)
        if save_to and stop.type == "run_completed":
            _save_files((await pool.service.files.with_data(stop.reply)).files, save_to)
        return is_answered

    if not loading.in_pool(config, db, ask):
        raise typer.Exit(1)


def chat(
    config: Config,
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Default: the session's agent, or the manifest's default.")
    ] = None,
    session: Session = None,
    db: Db = None,
) -> None:
    """Talk to an agent or team in the terminal."""

    async def run_chat(pool: AgentPool) -> bool:
        from agentpool_server.cli.terminal import ChatLoop

        return await ChatLoop(pool, config, db, name).run(session)

    if not loading.in_pool(config, db, run_chat):
        raise typer.Exit(1)


@approvals_app.command("list")
def list_approvals(config: Config, workspace: Workspace = None, db: Db = None, as_json: Json = False) -> None:
    """List the open approvals, the oldest first (the default)."""
    from agentpool_server.shared.text_approvals import describe_interrupt

    approvals = sorted(
        loading.in_workspaces(config, db, workspace, _open_approvals), key=lambda pair: pair[1].created_at
    )
    if as_json:
        shown = ("id", "run_id", "session_id", "node", "tool", "arguments", "created_at", "expires_at")
        shown += ("requested_by", "reason", "approver_role")
        items = [{**{key: getattr(a, key) for key in shown}, "workspace": name} for name, a in approvals]
        console.print_json(items)
    else:
        rows = [
            {"workspace": name, "asked": a.created_at, "session": a.session_id, "call": describe_interrupt(a)}
            for name, a in approvals
        ]
        console.print_record_table(rows, empty="No approval is open.", with_heading=False)


@approvals_app.command()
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
    from agentpool_server.cli.terminal import parse_arguments

    edited = None if arguments is None else parse_arguments(arguments)
    _answer_approval(
        config, db, approval_id, Answer(approved=True, arguments=edited, note=note, for_session=for_session)
    )


@approvals_app.command()
def reject(
    config: Config,
    approval_id: ApprovalId,
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="What the model is told.")] = None,
    db: Db = None,
) -> None:
    """Refuse the tool, and follow the run to its next stop."""
    from agentpool.interrupts import Answer

    _answer_approval(config, db, approval_id, Answer(approved=False, note=reason))


def _save_files(files: Sequence[File], folder: Path) -> None:
    """A name that is taken gets a number. Raises `Unavailable`."""
    try:
        for file in (file for file in files if file.data is not None):
            folder.mkdir(parents=True, exist_ok=True)
            wanted = folder / (file.name or "file")
            paths = chain([wanted], (wanted.with_stem(f"{wanted.stem}-{number}") for number in count(2)))
            with (path := next(path for path in paths if not path.exists())).open("xb") as stream:
                stream.write(file.data or b"")
            console.print_note(f"Saved {path}.")
    except OSError as error:
        raise Unavailable(f"The files cannot be saved in {folder}: {error.strerror}.") from error


def _run_record(run: Run) -> dict[str, object]:
    approvals = (asked for asked in run.interrupts if asked.kind == "approval")
    return {
        "run_id": run.id,
        "session_id": run.session_id,
        "agent": run.node,
        "status": run.status,
        "output": run.reply and run.reply.content,
        "files": run.reply.files if run.reply else (),
        "stop_reason": run.reply and run.reply.stop_reason,
        "usage": run.usage,
        "error": run.error,
        "approvals": [{"id": a.id, "tool": a.tool, "arguments": a.arguments} for a in approvals],
    }


def _read_stdin() -> str:
    if (decoded := decode_text(sys.stdin.buffer.read())) is None:
        raise InvalidRequest("The prompt on stdin is not text.")
    if decoded.guessed_encoding:
        console.print_note(f"Warning: the prompt was read as {decoded.guessed_encoding}, which is a guess.")
    return decoded.text


async def _open_approvals(database: Database, caller: Caller) -> list[Interrupt]:
    from agentpool.store.interrupts import list_open

    return await loading.read_all_pages(
        lambda after: database.read(list_open, caller, kind="approval", session_id=None, after=after, limit=500)
    )


def _answer_approval(config: Path, db: str | None, approval_id: str, answer: Answer) -> None:
    streams = sys.stdout.isatty()

    async def answer_and_follow(pool: AgentPool) -> bool:
        from agentpool_server.cli.terminal import TerminalClient

        terminal = TerminalClient(pool, config, db, keyboard=None, streams=streams)
        await terminal.enter_workspace_of(approval_id)
        segment = await pool.service.runs.answer(terminal.caller, {approval_id: answer})
        return terminal.report(await terminal.follow(segment.run, segment.after))

    if not loading.in_pool(config, db, answer_and_follow):
        raise typer.Exit(1)
