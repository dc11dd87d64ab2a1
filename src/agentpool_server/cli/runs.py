"""The `runs` commands, which use only the database."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from agentpool.errors import NotFound
from agentpool_server.cli import console, loading
from agentpool_server.cli.options import Config, Csv, Db, Json, ListByDefault, Workspace

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from agentpool.records import Run
    from agentpool.requests import Caller
    from agentpool.store.database import Database

Record = dict[str, Any]
Status = Literal["queued", "running", "waiting", "completed", "failed", "cancelled"]

LISTED = ("workspace", "run_id", "created_at", "agent", "user", "status", "input_tokens", "output_tokens", "cost")

runs_app = typer.Typer(cls=ListByDefault, no_args_is_help=True, help="List and show runs, with their tokens and cost.")


@runs_app.command("list")
def list_runs(
    config: Config,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Only runs of this agent, team or graph.")] = None,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="Only this user's runs.")] = None,
    status: Annotated[Status | None, typer.Option(help="Only runs with this status.")] = None,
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
        return [_summary(connection, run) for run in found.items]

    found = loading.in_workspaces(config, db, workspace, lambda database, admin: database.read(read, admin))
    records = sorted((record for _, record in found), key=lambda record: record["created_at"], reverse=True)
    console.print_records(records[:limit], LISTED, as_json=as_json, as_csv=as_csv, empty="There are no runs.")


@runs_app.command()
def show(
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
            return [await database.read(_summary, run) | _content(run)]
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


def _summary(connection: Connection, run: Run) -> Record:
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


def _content(run: Run) -> Record:
    waits_for = [{"id": each.id, "kind": each.kind, "message": each.message} for each in run.interrupts]
    return {"prompt": run.prompt, "output": run.reply and run.reply.content, "error": run.error, "waits_for": waits_for}
