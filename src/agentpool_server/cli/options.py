"""Arguments and options that several commands share."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup


def parse_time(text: str) -> datetime:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise typer.BadParameter("write a date or a time, such as 2027-01-31 or 2027-01-31T09:00+01:00") from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


Config = Annotated[Path, typer.Argument(metavar="CONFIG", help="The manifest, a YAML file; or a folder of agents.")]
Name = Annotated[str, typer.Argument(metavar="NAME", help="An agent, team or graph.")]
Db = Annotated[
    str | None,
    typer.Option(
        "--db",
        metavar="URL",
        help="sqlite:///PATH, postgresql://… or memory. Default: a file in .agentpool/ beside the manifest.",
    ),
]
Session = Annotated[
    str | None, typer.Option("--session", metavar="SESSION", help="Continue this session. An unknown name starts one.")
]
Workspace = Annotated[
    str | None, typer.Option("--workspace", metavar="NAME", help="Only this workspace. Default: all of them.")
]
Since = Annotated[
    datetime | None, typer.Option(metavar="TIME", parser=parse_time, help="From this date or time. Default zone: UTC.")
]
Until = Annotated[
    datetime | None,
    typer.Option(metavar="TIME", parser=parse_time, help="Before this date or time. Default zone: UTC."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]


class ListByDefault(TyperGroup):
    """A group whose `list` subcommand may be left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, *ctx.help_option_names):
            args = ["list", *args]
        return super().parse_args(ctx, args)
