"""`agentpool init`"""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from agentpool_server.cli import console, process
from agentpool_server.cli.options import Db
from agentpool_server.cli.scaffolds import SCAFFOLDS, write_new


def init(
    folder: Annotated[
        Path,
        typer.Argument(
            metavar="[FOLDER]", help="Default: the current one. With --describe, also a manifest.", show_default=False
        ),
    ] = Path(),
    template: Annotated[
        str | None, typer.Option("--template", metavar="KIND", help=f"One of {', '.join(SCAFFOLDS)}. Default: yaml.")
    ] = None,
    describe: Annotated[
        str | None, typer.Option("--describe", metavar="TEXT", help="Have a model draft the agent from this.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="MODEL", help="Drafts and runs a new manifest. Default: AGENTPOOL_MODEL."),
    ] = None,
    timezone: Annotated[
        str | None, typer.Option("--timezone", metavar="ZONE", help="That of the draft's schedule. Default: UTC.")
    ] = None,
    webhook: Annotated[str | None, typer.Option("--webhook", metavar="URL", help="Gets the draft's alerts.")] = None,
    format: Annotated[
        str | None, typer.Option("--format", metavar="KIND", help="The webhook's: discord, slack or json.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Save the draft without asking.")] = False,
    db: Db = None,
) -> None:
    """Write a small agent to start from. The default one works without a key."""
    if describe is None:
        given = {"model": model, "timezone": timezone, "webhook": webhook, "format": format, "yes": yes, "db": db}
        _refuse(given, "it goes with --describe.")
        return _scaffold(folder, template or "yaml")
    _refuse({"template": template}, "it does not go with --describe.")
    with process.starting_up():
        from agentpool.manifest.stored_agents import Channel, Prose
        from agentpool.manifest.triggers import TimeZone
        from agentpool_server.cli.drafts import DraftDialog

    drafting = DraftDialog(
        _valid("describe", Prose, describe),
        timezone=_valid("timezone", TimeZone, timezone or "UTC"),
        webhook=_valid("webhook", Channel, {"webhook": webhook}).webhook,
        format=_valid("format", Channel, {"format": format or "json"}).format,
        agreed=yes,
    )
    config = folder if folder.is_file() else folder / "agents.yml"
    if config.exists():
        _refuse({"model": model}, f"{config} exists, and its `builder.model` names the model.")
        return drafting.store_in(config, db)
    _refuse({"db": db}, f"there is no {config}, so the agent is written to that file.")
    return drafting.write_to(config, model)


def _scaffold(folder: Path, template: str) -> None:
    if (scaffold := SCAFFOLDS.get(template)) is None:
        raise typer.BadParameter(f"choose from {', '.join(SCAFFOLDS)}.", param_hint="--template")
    files = {folder / name: text for name, text in scaffold.files.items()}
    write_new(files)
    config = shlex.quote(str(folder / scaffold.config))
    console.say(f"Wrote {', '.join(map(str, files))}. {f'{scaffold.first}, then try' if scaffold.first else 'Try'}:\n")
    console.say(f"  agentpool run {config} assistant {shlex.quote(scaffold.prompt)}")
    console.say(f"  agentpool chat {config}")
    console.say(f"  agentpool serve {config}")


def _refuse(options: Mapping[str, object], reason: str) -> None:
    if name := next((name for name, value in options.items() if value), None):
        raise typer.BadParameter(reason, param_hint=f"--{name}")


def _valid(option: str, kind: Any, value: object) -> Any:
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter[Any](kind).validate_python(value)
    except ValidationError as error:
        message = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise typer.BadParameter(message, param_hint=f"--{option}") from None
