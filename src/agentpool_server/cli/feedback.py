"""`agentpool feedback`"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from agentpool_server.cli import console, loading
from agentpool_server.cli.options import Config, Db, Json, ListByDefault

if TYPE_CHECKING:
    from agentpool.store.feedback import Feedback

app = typer.Typer(cls=ListByDefault, no_args_is_help=True, help="List, total and export feedback on runs.")

Agent = Annotated[str | None, typer.Option(metavar="NAME", help="Only feedback on this agent, team or graph.")]
Version = Annotated[str | None, typer.Option(metavar="VERSION", help="Only feedback on this prompt version.")]


@app.command("list")
def list_(
    config: Config, agent: Agent = None, prompt_version: Version = None, db: Db = None, as_json: Json = False
) -> None:
    """List the feedback, the newest first (the default)."""
    from agentpool import messages
    from agentpool.store import feedback

    only = feedback.Filter(agent=agent, prompt_version=prompt_version)
    found = loading.in_store(
        config,
        db,
        lambda store, caller: loading.every_page(
            lambda after: store.read(feedback.recent, caller, only, after=after, limit=500)
        ),
    )
    if as_json:
        console.say_json(messages.as_json(found))
    elif not found:
        console.note("There is no feedback.")
    else:
        console.say_table(("RUN", "AGENT", "VERSION", "RATING", "CORRECTED", "COMMENT"), *map(_row, found))


@app.command()
def totals(config: Config, agent: Agent = None, db: Db = None, as_json: Json = False) -> None:
    """Total the feedback for each prompt version."""
    from agentpool import messages
    from agentpool.store import feedback

    only = feedback.Filter(agent=agent)
    found = loading.in_store(config, db, lambda store, caller: store.read(feedback.totals, caller, only))
    if as_json:
        console.say_json(messages.as_json(found))
        return
    rows = [("AGENT", "VERSION", "COUNT", "RATINGS", "MEAN", "CORRECTIONS")]
    for total in found:
        mean = f"{total.mean_rating:.2f}" if total.mean_rating else "-"
        counts = str(total.count), str(total.ratings), mean, str(total.corrections)
        rows.append((total.agent, total.prompt_version or "-", *counts))
    console.say_table(*rows)


@app.command()
def export(config: Config, agent: Agent = None, prompt_version: Version = None, db: Db = None) -> None:
    """Print a JSONL dataset of the runs that were corrected, or rated 4 or 5."""
    from agentpool.runs import feedback
    from agentpool.store.feedback import Filter

    only = Filter(agent=agent, prompt_version=prompt_version)
    if cases := loading.in_store(config, db, lambda store, caller: feedback.export(store, caller, only)):
        console.say(cases, end="")
    else:
        console.note("No run was corrected, or rated 4 or 5.")


def _row(given: Feedback) -> tuple[str, ...]:
    rating, corrected = str(given.rating or "-"), "no" if given.correction is None else "yes"
    return given.run_id, given.agent, given.prompt_version or "-", rating, corrected, given.comment or ""
