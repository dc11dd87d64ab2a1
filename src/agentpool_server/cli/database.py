"""The `db` commands, which upgrade, back up and copy the database."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from agentpool.errors import InvalidRequest
from agentpool_server.cli import console, loading, process
from agentpool_server.cli.options import Config, Db

if TYPE_CHECKING:
    from agentpool.store.database import Database

db_app = typer.Typer(no_args_is_help=True, help="Upgrade the database, back it up, or move it to PostgreSQL.")


@db_app.command()
def upgrade(config: Config, db: Db = None) -> None:
    """Create the tables, or migrate them to this release's format. A daemon does so too as it starts."""
    from agentpool.store.schema import REVISION

    database = _manifest_database(config, db)
    if database.location is None:
        raise InvalidRequest("A database in memory has nothing to upgrade. Name another with --db.")

    async def open_once() -> None:
        async with database:
            console.print_result(f"{database.location} is up to date, at format {REVISION}.")

    process.run(open_once())


@db_app.command()
def backup(
    config: Config,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The SQLite file to write.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace FILE if it exists.")] = False,
    db: Db = None,
) -> None:
    """Write a consistent copy of the SQLite database, also while a daemon uses it. Serve the copy to restore it."""
    from agentpool.store.backup import back_up

    source = _manifest_database(config, db)
    if source.path is None:
        advice = "Back it up with pg_dump." if source.is_server else "Name one with --db."
        raise InvalidRequest(f"The database, {source.location or 'memory'}, is no SQLite file. {advice}")
    back_up(source.path, file, overwrite=overwrite)
    console.print_note(f"Copied {source.path} to {file}.")


@db_app.command()
def copy(
    config: Config,
    url: Annotated[str, typer.Argument(metavar="URL", help="An empty database: postgresql://…")],
    db: Db = None,
) -> None:
    """Copy the manifest's SQLite database into PostgreSQL, whole or not at all. Stop its daemon first."""
    from agentpool.store.location import database_at

    source, target = _manifest_database(config, db), database_at(url, Path.cwd())
    if source.path is None:
        raise InvalidRequest(f"The source, {source.location or 'memory'}, is no SQLite file. Name one with --db.")
    if not target.is_server:
        raise InvalidRequest("The target must be a URL such as postgresql://agentpool@db.internal/agentpool.")
    from agentpool.store.postgres import PostgresDatabase
    from agentpool.store.postgres.copying import copy_pool

    assert isinstance(target, PostgresDatabase)
    counts = copy_pool(source.path, target)
    console.print_table(("TABLE", "ROWS"), *((name, str(count)) for name, count in counts.items()))
    console.print_note(f"Copied {source.path} to {target.location}. Name that with --db or AGENTPOOL_DB from now on.")


def _manifest_database(config: Path, db: str | None) -> Database:
    from agentpool.store.location import database_for

    return database_for(loading.read_manifest(config, allow_unset=True), db)
