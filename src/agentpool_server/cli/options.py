"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Config = Annotated[Path, typer.Argument(metavar="CONFIG", help="The manifest, a YAML file.")]
Name = Annotated[str, typer.Argument(metavar="NAME", help="An agent, team or graph.")]
Db = Annotated[
    str | None,
    typer.Option(
        "--db", metavar="URL", help="sqlite:///PATH or memory. Default: a file in .agentpool/ beside the manifest."
    ),
]
Session = Annotated[
    str | None, typer.Option("--session", metavar="SESSION", help="Continue this session. An unknown name starts one.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
