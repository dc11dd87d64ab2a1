"""The commands that use only the database: `sessions`, `feedback` and `db`."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from agentpool.errors import InvalidRequest
from agentpool_server.cli import console, loading, process
from agentpool_server.cli.options import Config, Db, Json, ListByDefault, Workspace

if TYPE_CHECKING:
    from agentpool.messages import Message
    from agentpool.records import Session
    from agentpool.requests import Caller
    from agentpool.runs.sessions import SessionHistory, SessionService
    from agentpool.store.database import Database
    from agentpool.store.feedback import Feedback

T = TypeVar("T")

feedback_app = typer.Typer(cls=ListByDefault, no_args_is_help=True, help="List, total and export feedback on runs.")

db_app = typer.Typer(no_args_is_help=True, help="Upgrade the database, back it up, or move it to PostgreSQL.")
AgentFilter = Annotated[str | None, typer.Option(metavar="NAME", help="Only feedback on this agent, team or graph.")]
VersionFilter = Annotated[str | None, typer.Option(metavar="VERSION", help="Only feedback on this prompt version.")]


@feedback_app.command("list")
def list_feedback(
    config: Config,
    agent: AgentFilter = None,
    prompt_version: VersionFilter = None,
    workspace: Workspace = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """List the feedback, the newest first (the default)."""
    from agentpool import messages
    from agentpool.store.feedback import FeedbackQuery, FeedbackService

    query = FeedbackQuery(agent=agent, prompt_version=prompt_version)
    found = loading.in_workspaces(
        config,
        db,
        workspace,
        lambda store, caller: loading.read_all_pages(
            lambda after: FeedbackService(store).recent(caller, query, after=after, limit=500)
        ),
    )
    found.sort(key=lambda pair: pair[1].created_at, reverse=True)
    if as_json:
        console.print_json([{**messages.as_json(feedback), "workspace": name} for name, feedback in found])
    elif not found:
        console.print_note("There is no feedback.")
    else:
        heading = ("RUN", "AGENT", "VERSION", "RATING", "CORRECTED", "COMMENT")
        console.print_workspace_table(heading, [(name, _feedback_row(feedback)) for name, feedback in found])


@feedback_app.command()
def totals(
    config: Config, agent: AgentFilter = None, workspace: Workspace = None, db: Db = None, as_json: Json = False
) -> None:
    """Total the feedback for each prompt version."""
    from agentpool import messages
    from agentpool.store.feedback import FeedbackQuery, FeedbackService

    query = FeedbackQuery(agent=agent)
    found = loading.in_workspaces(
        config, db, workspace, lambda store, caller: FeedbackService(store).totals(caller, query)
    )
    if as_json:
        console.print_json([{**messages.as_json(total), "workspace": name} for name, total in found])
        return
    rows = list[tuple[str, tuple[str, ...]]]()
    for name, total in found:
        mean = f"{total.mean_rating:.2f}" if total.mean_rating else "-"
        counts = str(total.count), str(total.ratings), mean, str(total.corrections)
        rows.append((name, (total.agent, total.prompt_version or "-", *counts)))
    console.print_workspace_table(("AGENT", "VERSION", "COUNT", "RATINGS", "MEAN", "CORRECTIONS"), rows)


@feedback_app.command()
def export(
    config: Config,
    agent: AgentFilter = None,
    prompt_version: VersionFilter = None,
    workspace: Workspace = None,
    db: Db = None,
) -> None:
    """Print a JSONL dataset of the runs that were corrected, or rated 4 or 5."""
    from agentpool.store.feedback import FeedbackQuery, FeedbackService

    query = FeedbackQuery(agent=agent, prompt_version=prompt_version)

    async def read(store: Database, caller: Caller) -> list[str]:
        return [await FeedbackService(store).export(caller, query)]

    if cases := "".join(lines for _, lines in loading.in_workspaces(config, db, workspace, read)):
        console.print_result(cases, end="")
    else:
        console.print_note("No run was corrected, or rated 4 or 5.")


@db_app.command()
def upgrade(config: Config, db: Db = None) -> None:
    """Create the tables, or migrate them to this release's format. A daemon does so too as it starts."""
    from agentpool.store.schema import REVISION

    database = _manifest_database(config, db)
    if database.location is None:
        raise InvalidRequest("A database in memory has nothing to upgrade. Name another with --db.")

    async def open_once() -> None:
        async with database:
            console.print_result(f"{database.location} is up to date, at format {REVISION}.")

    process.run(open_once())


@db_app.command()
def backup(
    config: Config,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The SQLite file to write.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace FILE if it exists.")] = False,
    db: Db = None,
) -> None:
    """Write a consistent copy of the SQLite database, also while a daemon uses it. Serve the copy to restore it."""
    from agentpool.store.backup import back_up
    from agentpool.store.location import database_for

    manifest = loading.read_manifest(config, allow_unset=True)
    source = database_for(manifest, db)
    if source.path is None:
        advice = "Back it up with pg_dump." if source.is_server else "Name one with --db."
        raise InvalidRequest(f"The database, {source.location or 'memory'}, is no SQLite file. {advice}")
    back_up(source.path, file, overwrite=overwrite)
    console.print_note(f"Copied {source.path} to {file}.")


@db_app.command()
def copy(
    config: Config,
    url: Annotated[str, typer.Argument(metavar="URL", help="An empty database: postgresql://…")],
    db: Db = None,
) -> None:
    """Copy the manifest's SQLite database into PostgreSQL, whole or not at all. Stop its daemon first."""
    from agentpool.store.location import database_at

    source, target = _manifest_database(config, db), database_at(url, Path.cwd())
    if source.path is None:
        raise InvalidRequest(f"The source, {source.location or 'memory'}, is no SQLite file. Name one with --db.")
    if not target.is_server:
        raise InvalidRequest("The target must be a URL such as postgresql://agentpool@db.internal/agentpool.")
    from agentpool.store.postgres import PostgresDatabase
    from agentpool.store.postgres.copying import copy_pool

    assert isinstance(target, PostgresDatabase)
    counts = copy_pool(source.path, target)
    console.print_table(("TABLE", "ROWS"), *((name, str(count)) for name, count in counts.items()))
    console.print_note(f"Copied {source.path} to {target.location}. Name that with --db or AGENTPOOL_DB from now on.")


def _feedback_row(feedback: Feedback) -> tuple[str, ...]:
    rating, corrected = str(feedback.rating or "-"), "no" if feedback.correction is None else "yes"
    return feedback.run_id, feedback.agent, feedback.prompt_version or "-", rating, corrected, feedback.comment or ""


def _manifest_database(config: Path, db: str | None) -> Database:
    from agentpool.store.location import database_for

    return database_for(loading.read_manifest(config, allow_unset=True), db)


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

    history = _with_session(config, db, workspace, session, SessionService.history)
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

    forked = _with_session(config, db, workspace, session, partial(SessionService.fork, at=at))
    console.print_result(forked.id)


@sessions_app.command()
def delete(config: Config, session: SessionName, workspace: Workspace = None, db: Db = None) -> None:
    """Delete a session with its runs and approvals."""
    from agentpool.runs.sessions import SessionService

    _with_session(config, db, workspace, session, SessionService.delete)
    console.print_note(f"Deleted {session}.")


def _with_session(
    config: Path,
    db: str | None,
    only: str | None,
    name: str,
    work: Callable[[SessionService, Caller, str], Awaitable[T]],
) -> T:
    """Find a session by id or alias, and run `work` with its id as an admin of its workspace."""
    from agentpool.runs.sessions import SessionService
    from agentpool.store import sessions

    async def find_and_work(database: Database, local: Caller) -> T:
        session = await database.read(sessions.get_in_any_workspace, local, name, only)
        return await work(SessionService(database), replace(local, workspace=session.workspace), session.id)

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
    for run in history.unrecorded_runs:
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
