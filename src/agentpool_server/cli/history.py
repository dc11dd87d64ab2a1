"""The `sessions`, `runs` and `feedback` commands, which use only the database."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import typer

from agentpool.errors import NotFound
from agentpool_server.cli import console, loading
from agentpool_server.cli.options import Config, Csv, Db, Json, ListByDefault, Workspace

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from agentpool.messages import Message
    from agentpool.records import Run, Session
    from agentpool.requests import Caller
    from agentpool.runs.sessions import SessionHistory, SessionService
    from agentpool.store.database import Database
    from agentpool.store.feedback import Feedback, FeedbackTotals

T = TypeVar("T")
Record = dict[str, Any]

feedback_app = typer.Typer(cls=ListByDefault, no_args_is_help=True, help="List, total and export feedback on runs.")
sessions_app = typer.Typer(cls=ListByDefault, no_args_is_help=True, help="List, read, fork and delete sessions.")
runs_app = typer.Typer(cls=ListByDefault, no_args_is_help=True, help="List and show runs, with their tokens and cost.")

AgentFilter = Annotated[str | None, typer.Option(metavar="NAME", help="Only feedback on this agent, team or graph.")]
VersionFilter = Annotated[str | None, typer.Option(metavar="VERSION", help="Only feedback on this prompt version.")]
SessionName = Annotated[str, typer.Argument(metavar="SESSION", help="The session's id or alias.")]
RunStatus = Literal["queued", "running", "waiting", "completed", "failed", "cancelled"]
RUN_COLUMNS = ("workspace", "run_id", "created_at", "agent", "user", "status", "input_tokens", "output_tokens", "cost")


@sessions_app.command("list")
def list_sessions(config: Config, workspace: Workspace = None, db: Db = None, as_json: Json = False) -> None:
    """List the sessions, the most recently used first (the default)."""
    from agentpool.runs.sessions import SessionService

    async def read(database: Database, caller: Caller) -> list[Session]:
        return await loading.read_all_pages(
            lambda after: SessionService(database).recent(caller, after=after, limit=500)
        )

    found = [session for _, session in loading.in_workspaces(config, db, workspace, read)]
    found.sort(key=lambda session: session.updated_at, reverse=True)
    if as_json:
        shown = ("id", "alias", "node", "title", "user", "workspace", "forked_from", "created_at", "updated_at")
        console.print_json([{key: getattr(session, key) for key in shown} for session in found])
    else:
        console.print_record_table([*map(_session_row, found)], empty="There are no sessions.")


@sessions_app.command("show")
def show_session(config: Config, session: SessionName, workspace: Workspace = None, db: Db = None) -> None:
    """Print a session's messages."""
    from agentpool.runs.sessions import SessionService

    history = _with_session(config, db, workspace, session, SessionService.history)
    for heading, text in _transcript(history):
        console.print_result(heading)
        for line in text.split("\n"):
            console.print_result(f"  {line}")


@sessions_app.command("fork")
def fork_session(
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


@sessions_app.command("delete")
def delete_session(config: Config, session: SessionName, workspace: Workspace = None, db: Db = None) -> None:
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


def _session_row(session: Session) -> Record:
    names = {"workspace": session.workspace, "session": session.id, "alias": session.alias, "agent": session.node}
    return {**names, "used": session.updated_at, "title": session.title or ""}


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


@runs_app.command("list")
def list_runs(
    config: Config,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Only runs of this agent, team or graph.")] = None,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="Only this user's runs.")] = None,
    status: Annotated[RunStatus | None, typer.Option(help="Only runs with this status.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000, help="Show at most this many.")] = 50,
    workspace: Workspace = None,
    db: Db = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """List the runs, the newest first (the default)."""
    from agentpool.store import runs

    def read(connection: Connection, admin: Caller) -> list[Record]:
        caller = admin if user is None else replace(admin, user=user, roles=())
        found = runs.recent(connection, caller, after=None, limit=limit, node=agent, status=status)
        return [_run_summary(connection, run) for run in found.items]

    found = loading.in_workspaces(config, db, workspace, lambda database, admin: database.read(read, admin))
    records = sorted((record for _, record in found), key=lambda record: record["created_at"], reverse=True)
    console.print_records(records[:limit], RUN_COLUMNS, as_json=as_json, as_csv=as_csv, empty="There are no runs.")


@runs_app.command("show")
def show_run(
    config: Config,
    run_id: Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")],
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Print a run with its prompt, and its output, its error or what it waits for."""
    from agentpool import messages
    from agentpool.store import audit, runs

    async def read(database: Database, admin: Caller) -> list[Record]:
        with suppress(NotFound):
            run = await database.read(runs.get, admin, run_id)
            await audit.record_reads(database, admin, run.session_id)
            return [await database.read(_run_summary, run) | _run_content(run)]
        return []

    if not (found := loading.in_workspaces(config, db, None, read)):
        raise NotFound(f"There is no run {run_id!r}.")
    record = messages.as_json(found[0][1])
    if as_json:
        console.print_json(record)
        return
    for name, value in record.items():
        if value not in (None, []):
            console.print_result(f"{name + ':':<15}" + messages.as_text(value).replace("\n", "\n" + " " * 15))


def _run_summary(connection: Connection, run: Run) -> Record:
    from agentpool.store import sessions

    session, usage = sessions.by_id(connection, run.session_id), run.usage
    return {
        "run_id": run.id,
        "session_id": run.session_id,
        "workspace": session and session.workspace,
        "user": session and session.user,
        "agent": run.node,
        "origin": run.origin,
        "status": run.status,
        "created_at": run.created_at,
        "ended_at": run.ended_at,
        "requests": usage.requests,
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cost": usage.cost and round(usage.cost, 9),
    }


def _run_content(run: Run) -> Record:
    waits_for = [{"id": each.id, "kind": each.kind, "message": each.message} for each in run.interrupts]
    return {"prompt": run.prompt, "output": run.reply and run.reply.content, "error": run.error, "waits_for": waits_for}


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
        console.print_json([{**asdict(feedback), "workspace": name} for name, feedback in found])
    else:
        console.print_record_table([_feedback_row(*pair) for pair in found], empty="There is no feedback.")


@feedback_app.command("totals")
def total_feedback(
    config: Config, agent: AgentFilter = None, workspace: Workspace = None, db: Db = None, as_json: Json = False
) -> None:
    """Total the feedback for each prompt version."""
    from agentpool.store.feedback import FeedbackQuery, FeedbackService

    query = FeedbackQuery(agent=agent)
    found = loading.in_workspaces(
        config, db, workspace, lambda store, caller: FeedbackService(store).totals(caller, query)
    )
    if as_json:
        console.print_json([{**asdict(total), "workspace": name} for name, total in found])
    else:
        console.print_record_table([_totals_row(*pair) for pair in found], empty="There is no feedback.")


@feedback_app.command("export")
def export_feedback(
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


def _feedback_row(workspace: str, feedback: Feedback) -> Record:
    names = {"workspace": workspace, "run": feedback.run_id, "agent": feedback.agent}
    verdict = {"rating": feedback.rating, "corrected": feedback.correction is not None}
    return {**names, "version": feedback.prompt_version, **verdict, "comment": feedback.comment or ""}


def _totals_row(workspace: str, totals: FeedbackTotals) -> Record:
    names = {"workspace": workspace, "agent": totals.agent, "version": totals.prompt_version}
    mean = totals.mean_rating and f"{totals.mean_rating:.2f}"
    return {**names, "count": totals.count, "ratings": totals.ratings, "mean": mean, "corrections": totals.corrections}
