"""Brings a database to the current schema. Alembic is slow to import, so it is loaded only to migrate."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from sqlalchemy import Column, Connection, MetaData, String, Table, inspect, select

from agentpool.errors import Unavailable
from agentpool.store import schema

logger = logging.getLogger(__name__)

FOLDER = Path(__file__).parent

version = Table("agentpool_version", MetaData(), Column("version_num", String(32), primary_key=True))


def upgrade(connection: Connection) -> None:
    """Create or migrate the schema, inside the caller's transaction.

    Raises:
        Unavailable: As `stored_revision` does. The database is left as it was.
    """
    if (stored := stored_revision(connection)) is None:
        schema.metadata.create_all(connection, checkfirst=False)
        version.create(connection)
        connection.execute(version.insert().values(version_num=schema.REVISION))
    elif stored != schema.REVISION:
        _migrate(connection)


def stored_revision(connection: Connection) -> str | None:
    """The revision of the database's schema, or None if it has no schema yet.

    Raises:
        Unavailable: The database belongs to a newer release or to another program.
    """
    tables = set(inspect(connection).get_table_names())
    if version.name not in tables:
        if taken := tables & schema.metadata.tables.keys():
            raise Unavailable(f"another program's table `{min(taken)}` is in it. Choose another database.")
        return None
    stored = connection.scalar(select(version.c.version_num)) or ""
    if stored > schema.REVISION:
        raise Unavailable(f"it has format {stored}, which is newer than this release's. Upgrade agentpool.")
    return stored


def run_steps(*steps: Iterable[Callable[[], None]]) -> None:
    """Call the functions of each step of a migration. Progress is logged as warnings, which every command shows."""
    began = time.monotonic()
    for number, functions in enumerate(steps, 1):
        for function in functions:
            function()
        logger.warning("Migration step %d of %d is done, after %.1f s", number, len(steps), time.monotonic() - began)


def _migrate(connection: Connection) -> None:
    from alembic import command
    from alembic.config import Config

    logger.warning("Migrating the database to format %s. If this is interrupted, it stays as it was.", schema.REVISION)
    config = Config(attributes={"connection": connection, "version_table": version.name})
    config.set_main_option("script_location", str(FOLDER).replace("%", "%%"))
    command.upgrade(config, "head")
