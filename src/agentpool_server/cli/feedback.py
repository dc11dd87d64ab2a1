"""`agentpool feedback`"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from agentpool_server.cli import console, loading
from agentpool_server.cli.options import Config, Db, Json, ListByDefault, Workspace

if TYPE_CHECKING:
    from agentpool.requests import Caller
    from agentpool.store.database import Database
    from agentpool.store.feedback import Feedback

app = typer.Typer(cls=ListByDefault, no_args_is_help=True, help="List, total and export feedback on runs.")

Agent = Annotated[str | None, typer.Option(metavar="NAME", help="Only feedback on this agent, team or graph.")]
Version = Annotated[str | None, typer.Option(metavar="VERSION", help="Only feedback on this prompt version.")]


@app.command("list")
def list_(
    config: Config,
    agent: Agent = None,
    prompt_version: Version = None,
    workspace: Workspace = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """List the feedback, the newest first (the default)."""
    from agentpool import messages
    from agentpool.store import feedback

    only = feedback.FeedbackQuery(agent=agent, prompt_version=prompt_version)
    found = loading.in_workspaces(
        config,
        db,
        workspace,
        lambda store, caller: loading.every_page(
            lambda after: store.read(feedback.recent, caller, only, after=after, limit=500)
        ),
    )
    found.sort(key=lambda it: it[1].created_at, reverse=True)
    if as_json:
        console.say_json([{**messages.as_json(given), "workspace": name} for name, given in found])
    elif not found:
        console.note("There is no feedback.")
    else:
        heading = ("RUN", "AGENT", "VERSION", "RATING", "CORRECTED", "COMMENT")
        console.say_workspace_table(heading, [(name, _row(given)) for name, given in found])


@app.command()
def totals(
    config: Config, agent: Agent = None, workspace: Workspace = None, db: Db = None, as_json: Json = False
) -> None:
    """Total the feedback for each prompt version."""
    from agentpool import messages
    from agentpool.store import feedback

    only = feedback.FeedbackQuery(agent=agent)
    found = loading.in_workspaces(
        config, db, workspace, lambda store, caller: store.read(feedback.totals, caller, only)
    )
    if as_json:
        console.say_json([{**messages.as_json(total), "workspace": name} for name, total in found])
        return
    rows = list[tuple[str, tuple[str, ...]]]()
    for name, total in found:
        mean = f"{total.mean_rating:.2f}" if total.mean_rating else "-"
        counts = str(total.count), str(total.ratings), mean, str(total.corrections)
        rows.append((name, (total.agent, total.prompt_version or "-", *counts)))
    console.say_workspace_table(("AGENT", "VERSION", "COUNT", "RATINGS", "MEAN", "CORRECTIONS"), rows)


@app.command()
def export(
    config: Config, agent: Agent = None, prompt_version: Version = None, workspace: Workspace = None, db: Db = None
) -> None:
    """Print a JSONL dataset of the runs that were corrected, or rated 4 or 5."""
    from agentpool.runs.feedback import FeedbackService
    from agentpool.store.feedback import FeedbackQuery

    only = FeedbackQuery(agent=agent, prompt_version=prompt_version)

    async def read(store: Database, caller: Caller) -> list[str]:
        return [await FeedbackService(store).export(caller, only)]

    if cases := "".join(lines for _, lines in loading.in_workspaces(config, db, workspace, read)):
        console.say(cases, end="")
    else:
        console.note("No run was corrected, or rated 4 or 5.")


def _row(given: Feedback) -> tuple[str, ...]:
    rating, corrected = str(given.rating or "-"), "no" if given.correction is None else "yes"
    return given.run_id, given.agent, given.prompt_version or "-", rating, corrected, given.comment or ""
