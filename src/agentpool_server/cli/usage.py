"""The `usage` and `budgets` commands, which use only the database."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from agentpool.errors import InvalidRequest
from agentpool_server.cli import console, loading
from agentpool_server.cli.options import Config, Csv, Db, Json, Since, Until, Workspace

if TYPE_CHECKING:
    from agentpool.manifest import Manifest
    from agentpool.records import Page
    from agentpool.requests import Caller
    from agentpool.spend.reports import UsageReports
    from agentpool.store.database import Database

BUDGET_COLUMNS = ("workspace", "scope", "name", "limit", "period", "spent", "reserved", "renews_at")
FURTHER_COUNTS = ("cached_tokens", "unpriced_requests", "estimated_requests")


def usage(
    config: Config,
    group_by: Annotated[
        str, typer.Option(metavar="FIELDS", help="day, user, key, agent or model, or several, as in day,user.")
    ] = "day",
    since: Since = None,
    until: Until = None,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="Only this user's requests.")] = None,
    key: Annotated[str | None, typer.Option(metavar="ID", help="Only the requests made with this key.")] = None,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Only this agent's requests.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Only the requests to this model.")] = None,
    workspace: Workspace = None,
    db: Db = None,
    as_json: Json = False,
    as_csv: Csv = False,
) -> None:
    """Total the model requests, with their tokens and their cost in US dollars."""
    from agentpool.spend.reports import parse_groups, report_columns
    from agentpool.store.ledger import UsageQuery

    equal = {"user": user, "key": key, "agent": agent, "model": model}
    query = UsageQuery(group_by=parse_groups(group_by), since=since, until=until, equal=equal)
    manifest = loading.read_manifest(config, allow_unset=True)
    columns = ["workspace", *report_columns(query)]
    found = _in_workspaces(manifest, db, workspace, lambda reports, caller: reports.totals(caller, query))
    records = [{name: record[name] for name in columns} for record in found]
    if not (as_json or as_csv):  # the table leaves out the further counts where they are all zero
        columns = [name for name in columns if name not in FURTHER_COUNTS or any(each[name] for each in records)]
    console.print_records(records, columns, as_json=as_json, as_csv=as_csv, empty="There is no usage.")


def budgets(
    config: Config, workspace: Workspace = None, db: Db = None, as_json: Json = False, as_csv: Csv = False
) -> None:
    """List the budgets, with what each has spent in US dollars and when it renews."""
    manifest = loading.read_manifest(config, allow_unset=True)
    try:
        records = _in_workspaces(manifest, db, workspace, lambda reports, caller: reports.budgets(caller))
    except ValueError:
        raise InvalidRequest("A budget in the manifest comes from a variable that is not set here.") from None
    console.print_records(records, BUDGET_COLUMNS, as_json=as_json, as_csv=as_csv, empty="There are no budgets.")


def _in_workspaces(
    manifest: Manifest,
    db: str | None,
    only: str | None,
    report: Callable[[UsageReports, Caller], Awaitable[Page[Any]]],
) -> list[dict[str, Any]]:
    """A report's items in one workspace, or in all that have spent anything. Those may have no sessions left."""
    from agentpool.spend.reports import UsageReports
    from agentpool.store import ledger

    async def read(database: Database, local: Caller) -> list[dict[str, Any]]:
        reports = UsageReports(database, lambda: manifest)
        names = [only] if only else sorted({local.workspace, *await database.read(ledger.workspace_names)})
        pages = {name: await report(reports, replace(local, workspace=name)) for name in names}
        return [{"workspace": name, **asdict(item)} for name, page in pages.items() for item in page.items]

    return loading.in_store(manifest, db, read)
