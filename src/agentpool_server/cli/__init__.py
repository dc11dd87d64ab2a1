"""The `agentpool` command. Commands import the runtime only when they run, so that `--help` is quick."""

from __future__ import annotations

from typing import Annotated

import typer

from agentpool.errors import AgentPoolError, InvalidRequest, ManifestError, NotFound
from agentpool_server.cli import (
    accounts,
    attach,
    console,
    database,
    evals,
    history,
    init,
    knowledge,
    manifests,
    process,
    run,
    serve,
    usage,
)

FAILED = 1
BAD_USAGE = 2

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    serve.serve,
    attach.attach,
    run.run,
    run.chat,
    init.init,
    manifests.validate,
    manifests.doctor,
    manifests.schema,
    manifests.graph,
    evals.optimize,
    usage.usage,
    usage.budgets,
    accounts.audit,
):
    app.command()(command)
app.add_typer(run.approvals_app, name="approvals")
app.add_typer(database.db_app, name="db")
app.command("eval")(evals.evaluate)
app.add_typer(history.feedback_app, name="feedback")
app.add_typer(knowledge.knowledge_app, name="knowledge")
app.add_typer(history.runs_app, name="runs")
app.add_typer(history.sessions_app, name="sessions")
app.add_typer(accounts.keys_app, name="keys")
app.add_typer(accounts.users_app, name="users")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        console.print_result(f"agentpool {version('agentpool')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Define agents and teams once, in YAML, and reach them from any client."""
    process.configure_logging()


def main() -> None:
    process.exit_process(process.call_on_large_stack(_run_command))


def _run_command() -> int:
    try:
        app(prog_name="agentpool")
    except SystemExit as system_exit:
        if not isinstance(system_exit.code, int):
            raise
        return system_exit.code
    except AgentPoolError as error:
        console.print_note(str(error) if isinstance(error, ManifestError) else f"Error: {error}")
        return BAD_USAGE if isinstance(error, ManifestError | InvalidRequest | NotFound) else FAILED
    return 0
