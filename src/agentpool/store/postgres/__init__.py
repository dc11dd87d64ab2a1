"""The store on a PostgreSQL server that several replicas share, and that may be unreachable for a while.

One advisory lock serializes writes, as SQLite's single writer does. Appends take that lock in shared mode.
This package needs the `postgres` extra, and is imported only for a URL that names PostgreSQL.
"""

from __future__ import annotations

import contextlib
import logging
import time
import uuid
from collections import deque
from typing import Any

import psycopg
from sqlalchemy import URL, Connection, event
from sqlalchemy.exc import StatementError
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.schema import CreateIndex

from agentpool.errors import AgentPoolError, InvalidRequest, Unavailable
from agentpool.store import migrations
from agentpool.store.database import DATABASE_AWAY, TOPICS, Database, DatabaseJob, JobQueue, take_jobs
from agentpool.store.postgres import connections
from agentpool.store.postgres.connections import (
    ALL_TOPICS,
    FAILURES,
    NotificationListener,
    cause_of,
    discard,
    is_lost,
    notify_statement,
    reason_of,
    send,
)

logger = logging.getLogger(__name__)

LOCK = int.from_bytes(b"agentpoo")
RETRY_INTERVAL = 0.2
STALLED_AFTER = connections.IDLE_TIMEOUT + 2
"""A transaction that takes longer is not just waiting for a frozen replica's lock."""
MAX_OUTAGE = 600
"""Seconds after which even the jobs that wait for the server fail."""

BEGIN_READ = "BEGIN ISOLATION LEVEL REPEATABLE READ"
BEGIN_APPEND = f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock_shared({LOCK})"
BEGIN_WRITE = f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock({LOCK})"

# Each writer's last commit number. After losing its connection during a commit, a writer checks it there.
_RECEIPTS = "agentpool_receipts"
_CREATE_RECEIPTS = (
    f"CREATE TABLE {_RECEIPTS} (writer text PRIMARY KEY, number bigint NOT NULL, at timestamptz NOT NULL)"
)


class _ConnectionLost(Exception):
    """The connection broke."""


class PostgresDatabase(Database):
    is_server = True

    def __init__(self, url: URL) -> None:
        super().__init__()
        self.url = connections.with_defaults(url)
        self._id = uuid.uuid4().hex
        self._connection: Connection | None = None
        self._pending: deque[list[DatabaseJob]] = deque()
        """The transactions to run, in their order."""
        self._in_doubt = False
        """Whether the first pending transaction may already have been committed."""
        self._commits = 0
        self._wrote = False
        self._away_since: float | None = None
        self._busy_since: float | None = None

    @property
    def location(self) -> str:
        return connections.display_url(self.url)

    @property
    def is_unreachable(self) -> bool:
        stalled = (since := self._busy_since) is not None and time.monotonic() - since > STALLED_AFTER
        return stalled or self._away_since is not None

    def _connect(self) -> Connection:
        try:
            with contextlib.ExitStack() as on_failure:
                self._engine = connections.engine_for(self.url)
                event.listen(self._engine, "before_cursor_execute", self._detect_write)
                connections.check_pooler(self._engine)
                connection = connections.connect(self._engine)
                on_failure.callback(discard, connection)
                # libpq has defaults for the name, but DBOS needs it in the URL.
                self.url = self.url.set(database=connections.driver_of(connection).info.dbname)
                # Replicas that start together take turns here. Importing Alembic can take longer than the timeout.
                send(connection, f"{BEGIN_WRITE}; SET LOCAL idle_in_transaction_session_timeout = '60s'")
                migrations.upgrade(connection)
                if connection.exec_driver_sql(f"SELECT to_regclass('{_RECEIPTS}')").scalar() is None:
                    send(connection, _CREATE_RECEIPTS)
                send(connection, f"DELETE FROM {_RECEIPTS} WHERE at < now() - interval '7 days'")
                connection.commit()
                on_failure.pop_all()
                self._connection = connection
                return connection
        except (*FAILURES, StatementError, Unavailable) as error:
            raise Unavailable(f"Cannot open the database {self.location}: {reason_of(error)}") from error

    def _serve(self, connection: Connection, jobs: JobQueue) -> None:
        listener = NotificationListener(self._engine, self._id, self._on_topics, lambda: self._repeated)
        listener.start()
        closing = False
        while not closing:
            batch, closing = take_jobs(jobs, RETRY_INTERVAL if self._connection is None else 60)
            if batch:
                self._pending.append(batch)
            if closing:
                self.waits_for_server = False
            # A connection that broke while it was idle says nothing about the server, so a new one is tried.
            tries = 1 if self._connection is None else 2
            if not any(self._run_pending() for _ in range(tries)):
                self._fail_pending()
        listener.close()
        if self._connection is not None:
            with contextlib.suppress(*FAILURES):
                send(self._connection, f"DELETE FROM {_RECEIPTS} WHERE writer = '{self._id}'")
            discard(self._connection)

    def _on_topics(self, topics: list[str]) -> None:
        if self._jobs is not None:
            self._loop.call_soon_threadsafe(
                lambda: self.on_change() if ALL_TOPICS in topics else self.on_topics(topics)
            )

    def _run_pending(self) -> bool:
        """Run the pending transactions. Return False if the connection failed."""
        try:
            self._busy_since = time.monotonic()
            connection = self._connection or self._reconnect()
            while self._pending:
                self._busy_since = time.monotonic()
                self._pending.extendleft(reversed(_separate_reads(self._pending.popleft())))
                error = self._transact(connection, self._pending[0])
                batch = self._pending.popleft()
                if error and len(batch) > 1:  # retry each job alone, so that one failure does not undo the others
                    self._pending.extendleft([job] for job in reversed(batch))
                    continue
                batch[0].error = error
                self._report(batch)
        except (_ConnectionLost, *FAILURES) as error:
            if self._connection is not None:
                discard(self._connection)
                self._connection = None
            elif self._away_since is None:
                logger.warning("The database is away: %s", reason_of(error))
                self._away_since = time.monotonic()
            return False
        finally:
            self._busy_since = None
        return True

    def _reconnect(self) -> Connection:
        connection = self._connection = connections.connect(self._engine)
        if self._in_doubt:
            send(connection, BEGIN_WRITE)  # waits until the old connection's transaction is over
            last = connection.exec_driver_sql(f"SELECT number FROM {_RECEIPTS} WHERE writer = '{self._id}'").scalar()
            connection.commit()
            self._in_doubt = False
            if last == self._commits:
                self._report(self._pending.popleft())
        if self._away_since is not None:
            logger.warning("The database is back after %.1f s", time.monotonic() - self._away_since)
            self._away_since = None
            self._on_topics([ALL_TOPICS])
        return connection

    def _fail_pending(self) -> None:
        """Fail the jobs that do not wait for the server. A commit in doubt waits: its caller needs the outcome."""
        waits = self.waits_for_server and time.monotonic() - (self._away_since or time.monotonic()) < MAX_OUTAGE
        in_doubt = [self._pending.popleft()] if self._in_doubt and self.waits_for_server else []
        self._in_doubt = bool(in_doubt)
        jobs = [job for batch in self._pending for job in batch]
        kept = [job for job in jobs if waits and job.waits_for_server]
        self._pending = deque([*in_doubt, kept] if kept else in_doubt)
        if refused := [job for job in jobs if not (waits and job.waits_for_server)]:
            for job in refused:
                job.error = Unavailable(DATABASE_AWAY)
            self._report(refused)

    def _transact(self, connection: Connection, batch: list[DatabaseJob]) -> Exception | None:
        """Commit the jobs, or else return what one of them raised. Raises `_ConnectionLost`."""
        modes = {job.mode for job in batch} - {"read"}
        try:
            send(connection, BEGIN_READ if not modes else BEGIN_APPEND if modes == {"append"} else BEGIN_WRITE)
            if topics := {topic for job in batch for topic in self._run(connection, job)}:
                self._commits += 1
                self._in_doubt = True
                receipt = (
                    f"INSERT INTO {_RECEIPTS} VALUES ('{self._id}', {self._commits}, now()) "
                    "ON CONFLICT (writer) DO UPDATE SET number = excluded.number, at = excluded.at"
                )
                send(connection, f"{receipt}; {notify_statement(self._id, topics)}; COMMIT")
            else:
                send(connection, "COMMIT")
        except Exception as error:
            if is_lost(connection, error):
                raise _ConnectionLost from error
            self._in_doubt = False
            send(connection, "ROLLBACK")
            return _translate_error(error)
        self._in_doubt = False
        return None

    def _run(self, connection: Connection, job: DatabaseJob) -> set[str]:
        """Run a job, and return the topics of what it wrote."""
        topics = connection.info[TOPICS] = set[str]()
        self._wrote = False
        job.run(connection)
        return topics or {ALL_TOPICS} if self._wrote else set()

    def _detect_write(self, connection: Connection, cursor: object, statement: str, *_: Any) -> None:
        if connection is self._connection and not statement.startswith("SELECT"):
            self._wrote = True


def _separate_reads(batch: list[DatabaseJob]) -> list[list[DatabaseJob]]:
    """Under the shared lock other replicas commit too, so a read among appends would not see one snapshot."""
    if {job.mode for job in batch} != {"append", "read"}:
        return [batch]
    return [[job for job in batch if job.mode == mode] for mode in ("append", "read")]


def _translate_error(error: Exception) -> Exception:
    if isinstance(error, StatementError) and isinstance(error.orig, AgentPoolError):  # a column refused a value
        return error.orig
    match cause_of(error):
        case psycopg.DataError() | psycopg.errors.ProgramLimitExceeded():
            return InvalidRequest("A name or value is too long for the database, or has a character that it refuses.")
        case psycopg.Error() if not isinstance(cause_of(error), psycopg.IntegrityError):
            return Unavailable(f"The database failed: {reason_of(error)}.")
        case _:
            return error


@compiles(CreateIndex, "postgresql")
def create_index(statement: CreateIndex, compiler: Any, **options: Any) -> str:
    """Apply a partial index's SQLite condition here too. Naming PostgreSQL's option would import its whole dialect."""
    declared = statement.element.dialect_options
    if (condition := declared["sqlite"]["where"]) is not None:
        declared["postgresql"]["where"] = condition
    return compiler.visit_create_index(statement, **options)
