"""`agentpool sessions`"""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from agentpool_server.cli import console, loading
from agentpool_server.cli.options import Config, Db, Json, ListByDefault, Workspace

if TYPE_CHECKING:
    from agentpool.messages import Message
    from agentpool.records import Session
    from agentpool.requests import Caller
    from agentpool.runs.sessions import SessionHistory
    from agentpool.store.database import Database

T = TypeVar("T")

sessions_app = typer.Typer(cls=ListByDefault, no_args_is_help=True, help="List, read, fork and delete sessions.")

SessionName = Annotated[str, typer.Argument(metavar="SESSION", help="The session's id or alias.")]


@sessions_app.command("list")
def list_sessions(config: Config, workspace: Workspace = None, db: Db = None, as_json: Json = False) -> None:
    """List the sessions, the most recently used first (the default)."""
    from agentpool import messages
    from agentpool.runs.sessions import SessionService

    async def read(database: Database, caller: Caller) -> list[Session]:
        return await loading.read_all_pages(
            lambda after: SessionService(database).recent(caller, after=after, limit=500)
        )

    found = [session for _, session in loading.in_workspaces(config, db, workspace, read)]
    found.sort(key=lambda session: session.updated_at, reverse=True)
    if as_json:
        shown = ("id", "alias", "node", "title", "user", "workspace", "forked_from", "created_at", "updated_at")
        console.print_json(messages.as_json([{key: getattr(session, key) for key in shown} for session in found]))
    elif not found:
        console.print_note("There are no sessions.")
    else:
        console.print_workspace_table(
            ("SESSION", "ALIAS", "AGENT", "USED", "TITLE"), [(s.workspace, _session_row(s)) for s in found]
        )


@sessions_app.command()
def show(config: Config, session: SessionName, workspace: Workspace = None, db: Db = None) -> None:
    """Print a session's messages."""
    from agentpool.runs.sessions import SessionService

    history = _with_session(
        config, db, workspace, session, lambda store, caller, name: SessionService(store).history(caller, name)
    )
    for heading, text in _transcript(history):
        console.print_result(heading)
        for line in text.split("\n"):
            console.print_result(f"  {line}")


@sessions_app.command()
def fork(
    config: Config,
    session: SessionName,
    at: Annotated[str | None, typer.Option(metavar="MESSAGE", help="The id of the last message to keep.")] = None,
    workspace: Workspace = None,
    db: Db = None,
) -> None:
    """Copy a session, and print the copy's id."""
    from agentpool.runs.sessions import SessionService

    def copy(database: Database, caller: Caller, name: str) -> Awaitable[Session]:
        return SessionService(database).fork(caller, name, at=at)

    console.print_result(_with_session(config, db, workspace, session, copy).id)


@sessions_app.command()
def delete(config: Config, session: SessionName, workspace: Workspace = None, db: Db = None) -> None:
    """Delete a session with its runs and approvals."""
    from agentpool.runs.sessions import SessionService

    _with_session(
        config, db, workspace, session, lambda database, caller, name: SessionService(database).delete(caller, name)
    )
    console.print_note(f"Deleted {session}.")


def _with_session(
    config: Path, db: str | None, only: str | None, name: str, work: Callable[[Database, Caller, str], Awaitable[T]]
) -> T:
    """Find a session by id or alias, and run `work` with its id as an admin of its workspace."""
    from agentpool.store import workspaces

    async def find_and_work(database: Database, local: Caller) -> T:
        session = await database.read(workspaces.session_named, local, name, only)
        return await work(database, replace(local, workspace=session.workspace), session.id)

    return loading.in_store(config, db, find_and_work)


def _session_row(session: Session) -> tuple[str, ...]:
    used = console.local_time(session.updated_at)
    return session.id, session.alias or "-", session.node or "-", used, session.title or ""


def _transcript(history: SessionHistory) -> Iterator[tuple[str, str]]:
    """A heading and a text for each message and each failure."""

    def failure_entry(run_id: str | None) -> Iterator[tuple[str, str]]:
        if failure := history.failures.get(run_id or ""):
            yield f"failed ({run_id}, {failure.code})", failure.message

    for run_id, turn in groupby(history.messages, lambda message: message.run_id):
        for message in turn:
            author = message.node if message.role == "assistant" and message.node else message.role
            status = "" if message.status == "complete" else f", {message.status}"
            yield f"{author} ({message.id}{status})", "\n".join(_message_lines(message))
        yield from failure_entry(run_id)
    for run in history.unheard:
        yield "user (not stored)", run.prompt
        yield from failure_entry(run.id)


def _message_lines(message: Message) -> Iterator[str]:
    from agentpool.messages import as_text

    if message.text:
        yield message.text
    for file in message.files:
        yield f"[file] {file.name or file.media_type}"
    for call in message.calls:
        yield f"[{call.name}] {json.dumps(call.arguments, ensure_ascii=False)}"
    for result in message.results:
        yield f"[{result.name}] {result.outcome}: {as_text(result.content)}"
