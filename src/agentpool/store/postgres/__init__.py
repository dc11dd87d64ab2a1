"""The store on a PostgreSQL server that several replicas share, and that may be unreachable for a while.

Writes run side by side, under the locks of `agentpool.store.locks`.
This package needs the `postgres` extra, and is imported only for a URL that names PostgreSQL.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Generator
from typing import Any

from sqlalchemy import URL, Connection, Engine
from sqlalchemy.exc import StatementError
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.schema import CreateIndex

from agentpool.errors import Unavailable
from agentpool.store import migrations, schema
from agentpool.store.database import DATABASE_AWAY, Database
from agentpool.store.jobs import DatabaseJob, DatabaseReader, JobQueue
from agentpool.store.postgres import connections, writers
from agentpool.store.postgres.connections import (
    ALL_TOPICS,
    BEGIN_READ,
    FAILURES,
    NotificationListener,
    discard,
    is_lost,
    reason_of,
    send,
    translate_error,
)
from agentpool.store.postgres.writers import BatchWriter, WaitingWriter, WriterContext

logger = logging.getLogger(__name__)

READERS = 3
STALLED_AFTER = 7
"""Seconds after which a server that has not finished a transaction counts as unreachable."""

BEGIN_MIGRATION = f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock({int.from_bytes(b'agentpoo')})"
"""Processes that start together take turns under this lock. Running replicas never take it."""
_MAY_CREATE = "SELECT has_schema_privilege(current_schema(), 'CREATE')"
_MAY_WRITE = "SELECT has_table_privilege('sessions', 'INSERT')"


class PostgresDatabase(Database):
    is_server = True

    def __init__(self, url: URL) -> None:
        super().__init__()
        self.url = connections.with_defaults(url)
        self._id = uuid.uuid4().hex
        self._writer: BatchWriter | None = None
        self._listener: NotificationListener | None = None
        self._is_stalled = False

    @property
    def location(self) -> str:
        return connections.display_url(self.url)

    @property
    def outage(self) -> str | None:
        if self._writer is None or self._listener is None:
            return None
        began = [since for since in (self._writer.busy_since, self._listener.busy_since) if since]
        is_stalled = bool(began) and time.monotonic() - min(began) > STALLED_AFTER
        if is_stalled != self._is_stalled:
            self._is_stalled = is_stalled
            stalled = f"The database has not finished a transaction for {STALLED_AFTER} s. New runs are refused."
            logger.warning(stalled if is_stalled else "The transaction that had stalled is over")
        return DATABASE_AWAY if is_stalled or self._writer.away_since is not None else None

    def inspect(self) -> str | None:
        with self._explaining_failure():
            connections.check_pooler(engine := connections.engine_for(self.url))
            with engine.connect() as connection:
                revision = migrations.stored_revision(connection)
                if revision != schema.REVISION and not connection.exec_driver_sql(_MAY_CREATE).scalar():
                    raise Unavailable("this user may not create its tables. Grant CREATE on the schema.")
                if revision is not None and not connection.exec_driver_sql(_MAY_WRITE).scalar():
                    raise Unavailable("this user may not write to its tables.")
                return revision

    def _connect(self) -> Connection:
        with self._explaining_failure(), contextlib.ExitStack() as on_failure:
            self._engine = connections.engine_for(self.url)
            connections.check_pooler(self._engine)
            connection = connections.connect(self._engine)
            on_failure.callback(discard, connection)
            # libpq has defaults for the name, but DBOS needs it in the URL.
            self.url = self.url.set(database=connections.driver_of(connection).info.dbname)
            # Importing Alembic can take longer than the usual timeout.
            send(connection, f"{BEGIN_MIGRATION}; SET LOCAL idle_in_transaction_session_timeout = '60s'")
            migrations.upgrade(connection)
            writers.prepare_receipts(connection)
            connection.commit()
            on_failure.pop_all()
            return connection

    @contextlib.contextmanager
    def _explaining_failure(self) -> Generator[None]:
        try:
            yield
        except (*FAILURES, StatementError, Unavailable) as error:
            raise Unavailable(f"Cannot open the database {self.location}: {reason_of(error)}") from error

    def _new_readers(self) -> list[DatabaseReader]:
        return [PostgresReader(self._engine) for _ in range(READERS)]

    def _write_probe(self, connection: Connection) -> None:
        writers.probe(connection)

    def _serve(self, connection: Connection, jobs: JobQueue) -> None:
        context = WriterContext(self._engine, self._id, self._report, lambda: self.waits_for_server)
        waiting = WaitingWriter(context)
        waiting_thread = threading.Thread(target=waiting.serve, args=(waiting.jobs,), name="store-waits", daemon=True)
        self._writer = BatchWriter(context, connection, waiting, on_return=lambda: self._on_topics([ALL_TOPICS]))
        self._listener = NotificationListener(self._engine, self._id, self._on_topics, lambda: self._repeated)
        waiting_thread.start()
        self._listener.start()
        self._writer.serve(jobs)
        waiting.jobs.put(None)
        waiting_thread.join()
        self._listener.close()

    def _on_topics(self, topics: list[str]) -> None:
        if self._jobs is not None:
            self._loop.call_soon_threadsafe(
                lambda: self.on_change() if ALL_TOPICS in topics else self.on_topics(topics)
            )


class PostgresReader(DatabaseReader):
    """A connection for reads.

    Reads that were all waiting when a snapshot was taken share it, which saves two round trips for each.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._connection: Connection | None = None
        self._snapshot_at: float | None = None

    def run(self, job: DatabaseJob) -> bool:
        try:
            connection = self._connection = self._connection or connections.connect(self._engine)
            if self._snapshot_at is None or self._snapshot_at <= job.submitted_at:
                begin = BEGIN_READ if self._snapshot_at is None else f"ROLLBACK; {BEGIN_READ}"
                self._snapshot_at = time.monotonic()
                send(connection, begin)
        except FAILURES:
            self.close()
            return False
        try:
            job.run(connection)
        except Exception as error:
            if is_lost(connection, error):
                self.close()
                return False
            job.error = translate_error(error)
            self.rest()
        return True

    def rest(self) -> None:
        if self._connection is not None and self._snapshot_at is not None:
            self._snapshot_at = None
            try:
                send(self._connection, "COMMIT")
            except FAILURES:
                self.close()

    def close(self) -> None:
        if self._connection is not None:
            discard(self._connection)
        self._connection = self._snapshot_at = None


@compiles(CreateIndex, "postgresql")
def create_index(statement: CreateIndex, compiler: Any, **options: Any) -> str:
    """Apply a partial index's SQLite condition here too. Naming PostgreSQL's option would import its whole dialect."""
    declared = statement.element.dialect_options
    if (condition := declared["sqlite"]["where"]) is not None:
        declared["postgresql"]["where"] = condition
    return compiler.visit_create_index(statement, **options)
