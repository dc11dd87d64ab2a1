"""`agentpool init`"""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from agentpool.errors import Conflict, Unavailable
from agentpool_server.cli import console
from agentpool_server.cli.scaffolds import SCAFFOLDS


def init(
    folder: Annotated[
        Path, typer.Argument(metavar="[FOLDER]", help="Default: the current one.", show_default=False)
    ] = Path(),
    template: Annotated[
        str, typer.Option("--template", metavar="KIND", help=f"One of {', '.join(SCAFFOLDS)}.")
    ] = "yaml",
) -> None:
    """Write a small agent to start from. The default one works without a key."""
    if (scaffold := SCAFFOLDS.get(template)) is None:
        raise typer.BadParameter(f"choose from {', '.join(SCAFFOLDS)}.", param_hint="--template")
    files = {folder / name: text for name, text in scaffold.files.items()}
    if taken := next((path for path in files if os.path.lexists(path)), None):
        raise Conflict(f"{taken} already exists, so nothing was written. Name another folder.")
    try:
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        raise Unavailable(f"Cannot write to {folder}: {error.strerror}.") from None
    config = shlex.quote(str(folder / scaffold.config))
    console.say(f"Wrote {', '.join(map(str, files))}. {f'{scaffold.first}, then try' if scaffold.first else 'Try'}:\n")
    console.say(f"  agentpool run {config} assistant {shlex.quote(scaffold.prompt)}")
    console.say(f"  agentpool chat {config}")
    console.say(f"  agentpool serve {config}")
