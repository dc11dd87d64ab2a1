"""Copies a pool from a SQLite file into PostgreSQL. Both store values alike, so rows pass through undecoded."""

from __future__ import annotations

import sqlite3
from collections.abc import Generator
from contextlib import closing, contextmanager
from pathlib import Path

from psycopg import sql
from sqlalchemy import Connection, NullPool, Table, create_engine, exists, func, inspect, select

from agentpool.errors import InvalidRequest, Unavailable
from agentpool.store import migrations, processes, schema
from agentpool.store.postgres import BEGIN_MIGRATION, PostgresDatabase, connections
from agentpool.store.postgres.connections import FAILURES, reason_of
from agentpool.store.sqlite import LOCK_TIMEOUT
from agentpool.store.statements import cause_of


def copy_pool(path: Path, target: PostgresDatabase) -> dict[str, int]:
    """Copy in one transaction, leave the file as it is, and return the number of rows in each table.

    Raises:
        InvalidRequest: The file holds no pool, the target holds one, or a process uses either.
        Unavailable: Either database failed. The target is as it was.
    """
    # Heartbeats are left out, so that the runs of the file's last processes are recovered at once.
    tables = [table for table in schema.metadata.sorted_tables if table is not schema.processes]
    try:
        with _locked_file(path) as source, _transaction(target) as destination:
            for connection, where in ((source, path), (destination, target.location)):
                _prepare(connection, str(where))
            if filled := [table.name for table in tables if destination.scalar(select(exists().select_from(table)))]:
                raise InvalidRequest(f"{target.location} is not empty: `{filled[0]}` has rows. Copy into a new one.")
            return {table.name: _copy_table(table, source, destination) for table in tables}
    except (*FAILURES, sqlite3.Error) as error:
        where = path if isinstance(cause_of(error), sqlite3.Error) else target.location
        raise Unavailable(f"Cannot copy: {where}: {reason_of(error)}") from error


@contextmanager
def _locked_file(path: Path) -> Generator[Connection]:
    """A connection that keeps other writers out. Nothing is committed, not even a migration."""
    if not path.is_file():
        raise InvalidRequest(f"There is no database at {path}.")
    with (
        closing(sqlite3.connect(path, LOCK_TIMEOUT, isolation_level=None)) as driver,
        create_engine("sqlite://", creator=lambda: driver, poolclass=NullPool).connect() as connection,
    ):
        driver.execute("BEGIN IMMEDIATE")
        if not inspect(connection).has_table(migrations.version.name):
            raise InvalidRequest(f"{path} is not a database of agentpool.")
        yield connection


@contextmanager
def _transaction(target: PostgresDatabase) -> Generator[Connection]:
    """A transaction that holds the lock for migrations, so that a replica which starts meanwhile waits."""
    connection = connections.engine_for(target.url).connect()
    try:
        connections.send(connection, BEGIN_MIGRATION)
        yield connection
        connections.send(connection, "COMMIT")
    finally:
        connections.discard(connection)


def _prepare(connection: Connection, where: str) -> None:
    try:
        migrations.upgrade(connection)
    except Unavailable as error:
        raise Unavailable(f"Cannot use the database {where}: {error}") from error
    if processes.live_ids(connection):
        raise InvalidRequest(f"{where} is in use. Stop every daemon and editor on it, and copy again.")


def _copy_table(table: Table, source: Connection, destination: Connection) -> int:
    name, columns = sql.Identifier(table.name), sql.SQL(", ").join(map(sql.Identifier, table.columns.keys()))
    try:
        with connections.driver_of(destination).cursor() as cursor:
            # Foreign keys are checked as the statement ends, so a child may come before its parent.
            with cursor.copy(sql.SQL("COPY {} ({}) FROM STDIN").format(name, columns)) as copy:
                for row in source.exec_driver_sql(str(select(table).compile(source))):
                    copy.write_row(row)
            count = cursor.rowcount
            cursor.execute(sql.SQL("ANALYZE {}").format(name))
    except FAILURES as error:
        raise Unavailable(f"Cannot copy the table `{table.name}`, so nothing was copied: {reason_of(error)}") from error
    if (column := table.autoincrement_column) is not None:
        last = source.scalar(select(func.max(column))) or 0
        if table.dialect_options["sqlite"]["autoincrement"]:  # the numbers of deleted rows must not be reused
            last = source.exec_driver_sql("SELECT seq FROM sqlite_sequence WHERE name = ?", (table.name,)).scalar() or 0
        sequence = func.pg_get_serial_sequence(table.name, column.name)
        destination.execute(select(func.setval(sequence, last + 1, False)))
    return count
