"""Brings a database to the current schema. Alembic is slow to import, so it is loaded only to migrate."""

from __future__ import annotations

from pathlib import Path

from sqlalchemy import Column, Connection, MetaData, String, Table, inspect, select

from agentpool.errors import Unavailable
from agentpool.store import schema

FOLDER = Path(__file__).parent

version = Table("agentpool_version", MetaData(), Column("version_num", String(32), primary_key=True))


def upgrade(connection: Connection) -> None:
    """Create or migrate the schema, inside the caller's transaction.

    Raises:
        Unavailable: The database belongs to a newer release or to another program. It is left as it was.
    """
    tables = set(inspect(connection).get_table_names())
    if version.name not in tables:
        if taken := tables & schema.metadata.tables.keys():
            raise Unavailable(f"another program's table `{min(taken)}` is in it. Choose another database.")
        schema.metadata.create_all(connection, checkfirst=False)
        version.create(connection)
        connection.execute(version.insert().values(version_num=schema.REVISION))
        return
    stored = connection.scalar(select(version.c.version_num))
    if stored == schema.REVISION:
        return
    if stored is not None and stored > schema.REVISION:
        raise Unavailable(f"it has format {stored}, which is newer than this release's. Upgrade agentpool.")
    _migrate(connection)


def _migrate(connection: Connection) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection, "version_table": version.name})
    config.set_main_option("script_location", str(FOLDER).replace("%", "%%"))
    command.upgrade(config, "head")
