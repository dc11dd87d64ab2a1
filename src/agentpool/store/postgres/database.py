"""Transactions on a server that several replicas share, and that may go away for a while.

One advisory lock gives every transaction what SQLite's single writer gives it. Appends share that lock.

Partial indexes are declared for SQLite alone, since naming PostgreSQL's option would import its whole dialect.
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
from agentpool.store import change_topics, migrations
from agentpool.store.database import AWAY, Database, DatabaseJob, Jobs, collect
from agentpool.store.postgres import connections
from agentpool.store.postgres.connections import (
    EVERYTHING,
    FAILURES,
    NotificationListener,
    cause_of,
    discard,
    is_lost,
    notification,
    reason_of,
    send,
)

logger = logging.getLogger(__name__)

LOCK = int.from_bytes(b"agentpoo")
RETRY_EVERY = 0.2
STALLED_AFTER = connections.IDLE_TIMEOUT + 2
"""A transaction that takes longer is not just waiting for a frozen replica's lock."""
PATIENCE = 600

_READ = "BEGIN ISOLATION LEVEL REPEATABLE READ"
_APPEND = f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock_shared({LOCK})"
_WRITE = f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock({LOCK})"

# Each writer's last commit. It tells one that lost its connection during a commit whether that went through.
_RECEIPTS = "agentpool_receipts"
_CREATE_RECEIPTS = (
    f"CREATE TABLE {_RECEIPTS} (writer text PRIMARY KEY, number bigint NOT NULL, at timestamptz NOT NULL)"
)


class _Lost(Exception):
    """The connection broke."""


class PostgresDatabase(Database):
    is_server = True

    def __init__(self, url: URL) -> None:
        super().__init__()
        self.url = connections.completed(url)
        self._id = uuid.uuid4().hex
        self._connection: Connection | None = None
        self._pending: deque[list[DatabaseJob]] = deque()
        """The transactions to run, in their order."""
        self._in_doubt = False
        """The first of them may or may not have been committed."""
        self._commits = 0
        self._wrote = False
        self._away_since: float | None = None
        self._busy_since: float | None = None

    @property
    def location(self) -> str:
        return connections.location_of(self.url)

    @property
    def is_away(self) -> bool:
        stalled = (since := self._busy_since) is not None and time.monotonic() - since > STALLED_AFTER
        return stalled or self._away_since is not None

    def _connect(self) -> Connection:
        try:
            with contextlib.ExitStack() as on_failure:
                self._engine = connections.engine_for(self.url)
                event.listen(self._engine, "before_cursor_execute", self._note_statement)
                connections.check_own_session(self._engine)
                connection = connections.connect(self._engine)
                on_failure.callback(discard, connection)
                # libpq has defaults for the name, but DBOS needs it in the URL.
                self.url = self.url.set(database=connections.driver_of(connection).info.dbname)
                # Replicas that start together take turns here. Importing Alembic can take longer than the timeout.
                send(connection, f"{_WRITE}; SET LOCAL idle_in_transaction_session_timeout = '60s'")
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

    def _serve(self, connection: Connection, jobs: Jobs) -> None:
        listener = NotificationListener(self._engine, self._id, self._tell, lambda: self._repeated)
        listener.start()
        closing = False
        while not closing:
            batch, closing = collect(jobs, RETRY_EVERY if self._connection is None else 60)
            if batch:
                self._pending.append(batch)
            if closing:
                self.waits = False
            # A connection that broke while it was idle says nothing about the server, so a new one gets a try.
            tries = 1 if self._connection is None else 2
            if not any(self._work_off() for _ in range(tries)):
                self._turn_away()
        listener.close()
        if self._connection is not None:
            with contextlib.suppress(*FAILURES):
                send(self._connection, f"DELETE FROM {_RECEIPTS} WHERE writer = '{self._id}'")
            discard(self._connection)

    def _tell(self, topics: list[str]) -> None:
        if self._jobs is not None:
            self._loop.call_soon_threadsafe(lambda: self.on_change() if EVERYTHING in topics else self.on_news(topics))

    def _work_off(self) -> bool:
        """Run what is pending, and say whether the server was there for all of it."""
        try:
            self._busy_since = time.monotonic()
            connection = self._connection or self._reconnect()
            while self._pending:
                self._busy_since = time.monotonic()
                self._pending.extendleft(reversed(_apart(self._pending.popleft())))
                error = self._transact(connection, self._pending[0])
                batch = self._pending.popleft()
                if error and len(batch) > 1:  # one job's failure must not be the others'
                    self._pending.extendleft([job] for job in reversed(batch))
                    continue
                batch[0].error = error
                self._report(batch)
        except (_Lost, *FAILURES) as error:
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
            send(connection, _WRITE)  # waits until the old connection's transaction is over
            last = connection.exec_driver_sql(f"SELECT number FROM {_RECEIPTS} WHERE writer = '{self._id}'").scalar()
            connection.commit()
            self._in_doubt = False
            if last == self._commits:
                self._report(self._pending.popleft())
        if self._away_since is not None:
            logger.warning("The database is back after %.1f s", time.monotonic() - self._away_since)
            self._away_since = None
            self._tell([EVERYTHING])
        return connection

    def _turn_away(self) -> None:
        """Fail the jobs that cannot wait. One in doubt has to: its caller must learn what became of it."""
        waits = self.waits and time.monotonic() - (self._away_since or time.monotonic()) < PATIENCE
        doubtful = [self._pending.popleft()] if self._in_doubt and self.waits else []
        self._in_doubt = bool(doubtful)
        jobs = [job for batch in self._pending for job in batch]
        kept = [job for job in jobs if waits and job.patient]
        self._pending = deque([*doubtful, kept] if kept else doubtful)
        if refused := [job for job in jobs if not (waits and job.patient)]:
            for job in refused:
                job.error = Unavailable(AWAY)
            self._report(refused)

    def _transact(self, connection: Connection, batch: list[DatabaseJob]) -> Exception | None:
        """Commit the jobs, or else return what one of them raised. Raises `_Lost`."""
        modes = {job.mode for job in batch} - {"read"}
        try:
            send(connection, _READ if not modes else _APPEND if modes == {"append"} else _WRITE)
            if topics := {topic for job in batch for topic in self._run(connection, job)}:
                self._commits += 1
                self._in_doubt = True
                receipt = (
                    f"INSERT INTO {_RECEIPTS} VALUES ('{self._id}', {self._commits}, now()) "
                    "ON CONFLICT (writer) DO UPDATE SET number = excluded.number, at = excluded.at"
                )
                send(connection, f"{receipt}; {notification(self._id, topics)}; COMMIT")
            else:
                send(connection, "COMMIT")
        except Exception as error:
            if is_lost(connection, error):
                raise _Lost from error
            self._in_doubt = False
            send(connection, "ROLLBACK")
            return _explain(error)
        self._in_doubt = False
        return None

    def _run(self, connection: Connection, job: DatabaseJob) -> set[str]:
        """Return the topics of what the job wrote."""
        topics = connection.info[change_topics.TOPICS] = set[str]()
        self._wrote = False
        job.run(connection)
        return topics or {EVERYTHING} if self._wrote else set()

    def _note_statement(self, connection: Connection, cursor: object, statement: str, *_: Any) -> None:
        if connection is self._connection and not statement.startswith("SELECT"):
            self._wrote = True


def _apart(batch: list[DatabaseJob]) -> list[list[DatabaseJob]]:
    """Under the shared lock other replicas commit too, so a read among appends would not see a single moment."""
    if {job.mode for job in batch} != {"append", "read"}:
        return [batch]
    return [[job for job in batch if job.mode == mode] for mode in ("append", "read")]


def _explain(error: Exception) -> Exception:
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
    declared = statement.element.dialect_options
    if (condition := declared["sqlite"]["where"]) is not None:
        declared["postgresql"]["where"] = condition
    return compiler.visit_create_index(statement, **options)
