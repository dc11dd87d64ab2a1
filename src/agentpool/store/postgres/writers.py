"""The two connections on which a replica writes to PostgreSQL.

`BatchWriter` commits all queued jobs together, and never waits long for a lock. A job whose lock is taken goes to
`WaitingWriter`, so that it delays no other job. If the lock stays taken, that writer ends the transactions of frozen
replicas, which run them again when they wake.
"""

from __future__ import annotations

import contextlib
import logging
import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from psycopg import errors, sql
from sqlalchemy import Connection, Engine, event

from agentpool.errors import Unavailable
from agentpool.store.database import DATABASE_AWAY, TOPICS, announce
from agentpool.store.jobs import JOB, MAX_OUTAGE, DatabaseJob, JobQueue, take_jobs
from agentpool.store.locks import FALLBACK, LOCKS, RUN_NUMBERS, LockName, TransactionLocks, advisory_key
from agentpool.store.postgres import connections
from agentpool.store.postgres.connections import (
    ALL_TOPICS,
    BEGIN_READ,
    FAILURES,
    IDLE_TIMEOUT,
    discard,
    driver_of,
    is_lost,
    notify_statement,
    reason_of,
    send,
    translate_error,
)
from agentpool.store.statements import cause_of

logger = logging.getLogger(__name__)

RETRY_INTERVAL = 0.2
MAX_CONFLICTS = 3
FROZEN_AFTER = 0.5
"""Seconds of silence inside a transaction after which a writer that waits for a lock ends that transaction."""
MAX_LOCK_WAIT = 10
"""Seconds after which a job that waits for a lock fails, unless it waits out outages."""

LOCKED = "What the request needs is locked in the database. Try again in a moment."

# A write holds an advisory lock of one of these classes, with its writer's number as the key. The second marks a
# transaction that is run again after a lost connection. It may just be slow, so it is given more time.
_FIRST_TRY, _REPEATED_TRY = int.from_bytes(b"agp1"), int.from_bytes(b"agp2")

_END_FROZEN = f"""
    SELECT pid, pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND objsubid = 2 AND classid IN ({_FIRST_TRY}, {_REPEATED_TRY}) AND granted
    AND datname = current_database() AND usename = current_user AND wait_event IN ('ClientRead', 'ClientWrite')
    AND state_change < clock_timestamp()
        - interval '1 s' * CASE classid WHEN {_FIRST_TRY} THEN {FROZEN_AFTER} ELSE {IDLE_TIMEOUT} END
"""

_NUMBER_RUNS = sql.SQL(f"""
    SELECT pg_advisory_xact_lock_shared({advisory_key(RUN_NUMBERS)});
    UPDATE runs SET number = final.number FROM (
        SELECT id, nextval(pg_get_serial_sequence('runs', 'number')) AS number
        FROM (SELECT id FROM runs WHERE id IN ({{}}) ORDER BY number) AS inserted
    ) AS final WHERE runs.id = final.id
""")  # pyright: ignore[reportArgumentType]

# Each writer's last commit number. After losing its connection during a commit, a writer checks it there.
_RECEIPTS = "agentpool_receipts"
_CREATE_RECEIPTS = (
    f"CREATE TABLE {_RECEIPTS} (writer text PRIMARY KEY, number bigint NOT NULL, at timestamptz NOT NULL)"
)


def prepare_receipts(connection: Connection) -> None:
    if connection.exec_driver_sql(f"SELECT to_regclass('{_RECEIPTS}')").scalar() is None:
        send(connection, _CREATE_RECEIPTS)
    send(connection, f"DELETE FROM {_RECEIPTS} WHERE at < now() - interval '7 days'")


def probe(connection: Connection) -> None:
    """Wait as a run's write would if a table is locked. The commit then writes a receipt."""
    connection.exec_driver_sql("LOCK TABLE sessions, runs, messages, events IN ROW EXCLUSIVE MODE")
    announce(connection, "probes")


class WriterContext(NamedTuple):
    """What a writer needs from its database."""

    engine: Engine
    sender: str
    """The id under which this process sends notifications."""
    report: Callable[[list[DatabaseJob]], None]
    waits_for_server: Callable[[], bool]


class _ConnectionLost(Exception):
    """The connection broke."""


class _QueuedBehind(Exception):
    """An earlier job of this process waits for the same lock."""


class _Rollback(NamedTuple):
    error: Exception
    job: DatabaseJob | None
    """None if the transaction failed outside its jobs."""


class PostgresWriter(ABC):
    """Commits each job exactly once on one connection, also when that connection breaks."""

    lock_timeout: ClassVar[float]
    """Seconds for which a statement waits for a lock."""

    def __init__(self, context: WriterContext) -> None:
        self.away_since: float | None = None
        self.busy_since: float | None = None
        self._context = context
        self._id = secrets.token_hex(16)
        self._number = secrets.randbits(31)
        self._connection: Connection | None = None
        self._pending: deque[list[DatabaseJob]] = deque()
        """The transactions to run, in their order."""
        self._in_doubt = False
        """Whether the first pending transaction may already have been committed."""
        self._lock_class = _FIRST_TRY
        self._commits = 0
        self._wrote = False
        self._closing = False

    def serve(self, jobs: JobQueue) -> None:
        """Run and report jobs until the queue yields None, then close the connection."""
        while not self._closing or self._pending:
            is_away = self.away_since is not None
            if not self._closing:
                batch, self._closing = take_jobs(jobs, RETRY_INTERVAL if is_away else 0 if self._pending else 60)
                self._accept(batch)
            if not (self._pending or is_away):
                continue
            # A connection that broke while it was idle says nothing about the server, so a new one is tried.
            tries = 1 if self._connection is None else 2
            if not any(self._try_next() for _ in range(tries)):
                self._fail_pending()
        if self._connection is not None:
            with contextlib.suppress(*FAILURES):
                send(self._connection, f"DELETE FROM {_RECEIPTS} WHERE writer = '{self._id}'")
            discard(self._connection)

    @abstractmethod
    def _accept(self, jobs: list[DatabaseJob]) -> None:
        """Add jobs to the pending transactions."""

    @abstractmethod
    def _on_blocked(self, connection: Connection, job: DatabaseJob) -> None:
        """Deal with a job that was rolled back because a lock is taken. It is no longer pending."""

    def _on_away(self, error: Exception) -> None:
        self.away_since = time.monotonic()

    def _on_back(self) -> None:
        self.away_since = None

    def _before_lock(self, name: LockName) -> None:
        assert self._connection is not None
        self._connection.info[JOB].last_lock = name

    def _report(self, jobs: list[DatabaseJob]) -> None:
        self._context.report(jobs)

    def _may_wait(self, job: DatabaseJob) -> bool:
        return job.waits_for_server and job.age < MAX_OUTAGE and self._context.waits_for_server() and not self._closing

    def _fail(self, jobs: list[DatabaseJob], reason: str) -> None:
        for job in jobs:
            job.error = Unavailable(reason)
        self._report(jobs)

    def _use(self, connection: Connection) -> Connection:
        event.listen(connection, "before_cursor_execute", self._before_statement)
        self._connection = connection
        return connection

    def _try_next(self) -> bool:
        """Run the first pending transaction. Return False if the connection failed."""
        try:
            self.busy_since = time.monotonic()
            connection = self._connection or self._reconnect()
            if self._pending:
                self._run_next(connection)
        except (_ConnectionLost, *FAILURES) as error:
            self._lock_class = _REPEATED_TRY
            if self._connection is not None:
                discard(self._connection)
                self._connection = None
            elif self.away_since is None:
                self._on_away(error)
            return False
        finally:
            self.busy_since = None
        self._lock_class = _FIRST_TRY
        return True

    def _run_next(self, connection: Connection) -> None:
        rollback = self._transact(connection, self._pending[0])
        batch = self._pending.popleft()
        if rollback is None:
            self._report(batch)
            return
        first, *rest = batch
        if rollback.job is None and rest:  # each job runs alone, to find the one at fault
            self._pending.extendleft([job] for job in reversed(batch))
        elif rollback.job not in (None, first):  # it may have failed because of those before it, so they commit first
            cut = next(index for index, job in enumerate(batch) if job is rollback.job)
            self._pending.extendleft([batch[cut:], batch[:cut]])
        elif _is_conflict(rollback.error) and first.conflicts < MAX_CONFLICTS:
            first.conflicts += 1
            self._pending.appendleft(batch)
        else:
            if rest:
                self._pending.appendleft(rest)
            if _is_blocked(rollback.error):
                self._on_blocked(connection, first)
            else:
                first.error = translate_error(rollback.error)
                self._report([first])

    def _reconnect(self) -> Connection:
        connection = self._use(connections.connect(self._context.engine))
        if self._in_doubt:
            # These locks are free once the old connection's transaction is over.
            waits = (f"SELECT pg_advisory_xact_lock({each}, {self._number})" for each in (_FIRST_TRY, _REPEATED_TRY))
            send(connection, "; ".join(waits))
            if self._resolve_doubt(connection):
                self._report(self._pending.popleft())
        if self.away_since is not None:
            self._on_back()
        return connection

    def _resolve_doubt(self, connection: Connection) -> bool:
        """Whether the last commit went through."""
        last = connection.exec_driver_sql(f"SELECT number FROM {_RECEIPTS} WHERE writer = '{self._id}'").scalar()
        self._in_doubt = False
        return last == self._commits

    def _fail_pending(self) -> None:
        """Fail the jobs that do not wait for the server. A commit in doubt waits: its caller needs the outcome."""
        self._in_doubt = self._in_doubt and self._context.waits_for_server() and not self._closing
        in_doubt = [self._pending.popleft()] if self._in_doubt else []
        waiting = {job: self._may_wait(job) for batch in self._pending for job in batch}
        self._pending = deque(in_doubt)
        self._accept([job for job, waits in waiting.items() if waits])
        if refused := [job for job, waits in waiting.items() if not waits]:
            self._fail(refused, DATABASE_AWAY)

    def _transact(self, connection: Connection, batch: list[DatabaseJob]) -> _Rollback | None:
        """Commit the jobs, or else return why they were rolled back. Raises `_ConnectionLost`."""
        locks, topics, job = TransactionLocks(self._before_lock), set[str](), None
        try:
            if batch[0].mode == "read":
                send(connection, BEGIN_READ)
            else:
                send(connection, self._begin_statement())
                connection.info[LOCKS] = locks
            for job in batch:
                announced = connection.info[TOPICS] = set[str]()
                self._wrote, locks.needs_fallback, job.last_lock = False, True, None
                job.run(connection)
                if self._wrote:
                    topics |= announced or {ALL_TOPICS}
            job = None
            if topics:
                self._commits += 1
                self._in_doubt = True
            send(connection, self._commit_statement(topics, locks.new_runs) if topics else "COMMIT")
        except Exception as error:
            if is_lost(connection, error):
                raise _ConnectionLost from error
            connection.info.pop(LOCKS, None)
            send(connection, "ROLLBACK")
            only_notifying_failed = self._in_doubt and self._resolve_doubt(connection)
            return None if only_notifying_failed else _Rollback(error, job)
        self._in_doubt = False
        connection.info.pop(LOCKS, None)
        return None

    def _begin_statement(self) -> str:
        return (
            f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock({self._lock_class}, {self._number}); "
            f"SET LOCAL lock_timeout = {self.lock_timeout * 1000:.0f}"
        )

    def _commit_statement(self, topics: set[str], new_runs: Sequence[str]) -> str:
        statements = [
            "SET LOCAL lock_timeout = 0",
            f"INSERT INTO {_RECEIPTS} VALUES ('{self._id}', {self._commits}, now()) "
            "ON CONFLICT (writer) DO UPDATE SET number = excluded.number, at = excluded.at",
        ]
        if new_runs:
            statements.append(_NUMBER_RUNS.format(sql.SQL(", ").join(map(sql.Literal, new_runs))).as_string())
        # Transactions that notify commit one at a time. This one is flushed to disk, so NOTIFY comes after it.
        return "; ".join([*statements, "COMMIT", notify_statement(self._context.sender, topics)])

    def _before_statement(self, connection: Connection, cursor: object, statement: str, *_: Any) -> None:
        if not statement.startswith("SELECT"):
            self._wrote = True
        elif (locks := connection.info.get(LOCKS)) and locks.needs_fallback:
            locks.needs_fallback = False
            if FALLBACK not in locks.held:
                self._before_lock(FALLBACK)
                send(connection, f"SELECT pg_advisory_xact_lock({advisory_key(FALLBACK)})")
                locks.held.add(FALLBACK)


class WaitingWriter(PostgresWriter):
    """Runs the jobs whose locks were taken, together if they wait for the same one. It connects at its first job."""

    lock_timeout = FROZEN_AFTER / 2

    def __init__(self, context: WriterContext) -> None:
        super().__init__(context)
        self.jobs = JobQueue()
        self._awaited: dict[DatabaseJob, LockName | None] = {}
        self._waiters = Counter[LockName | None]()
        self._guard = threading.Lock()
        self._next_warning = 0.0

    def put(self, job: DatabaseJob) -> None:
        with self._guard:
            self._awaited[job] = job.last_lock
            self._waiters[job.last_lock] += 1
        self.jobs.put(job)

    def waits_for(self, name: LockName) -> bool:
        return name in self._waiters

    def _accept(self, jobs: list[DatabaseJob]) -> None:
        by_lock: dict[LockName | None, list[DatabaseJob]] = {}
        for job in jobs:
            by_lock.setdefault(self._awaited[job], []).append(job)
        self._pending.extend(by_lock.values())

    def _on_away(self, error: Exception) -> None:
        super()._on_away(error)
        logger.warning("Cannot connect to the database to wait for a lock: %s", reason_of(error))

    def _report(self, jobs: list[DatabaseJob]) -> None:
        super()._report(jobs)
        with self._guard:
            self._waiters -= Counter(self._awaited.pop(job) for job in jobs)

    def _on_blocked(self, connection: Connection, job: DatabaseJob) -> None:
        # The jobs for other locks go first. Those for this lock keep their order.
        queued = [job, *(each for batch in self._pending for each in batch)]
        queued.sort(key=lambda each: self._awaited[each] == self._awaited[job])
        patience = 2 * FROZEN_AFTER if self._closing or not self._context.waits_for_server() else MAX_LOCK_WAIT
        overdue = {each: each.age > patience and not self._may_wait(each) for each in queued}
        self._pending.clear()
        self._accept([each for each, is_overdue in overdue.items() if not is_overdue])
        self._fail([each for each, is_overdue in overdue.items() if is_overdue], LOCKED)
        if ended := driver_of(connection).execute(_END_FROZEN.encode()).fetchall():
            backends = ", ".join(str(pid) for pid, _ in ended)
            logger.warning("Ended the transaction of a replica that stalled while it held locks (backend %s)", backends)
        elif job.age > 2 * FROZEN_AFTER and time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + MAX_LOCK_WAIT
            logger.warning("A write has waited %.1f s for a lock in the database", job.age)


class BatchWriter(PostgresWriter):
    """Commits all queued jobs in one transaction. It also runs the reads that lost their connections."""

    lock_timeout = 0.02

    def __init__(
        self, context: WriterContext, connection: Connection, waiting: WaitingWriter, on_return: Callable[[], None]
    ) -> None:
        """`on_return` is called when the server is back after an outage."""
        super().__init__(context)
        self._waiting = waiting
        self._on_return = on_return
        self._use(connection)

    def _accept(self, jobs: list[DatabaseJob]) -> None:
        reads, writes = [job for job in jobs if job.mode == "read"], [job for job in jobs if job.mode != "read"]
        self._pending.extend(filter(None, (writes, reads)))

    def _before_lock(self, name: LockName) -> None:
        super()._before_lock(name)
        if self._waiting.waits_for(name):
            raise _QueuedBehind

    def _on_blocked(self, connection: Connection, job: DatabaseJob) -> None:
        self._waiting.put(job)

    def _on_away(self, error: Exception) -> None:
        super()._on_away(error)
        logger.warning("The database is away: %s", reason_of(error))

    def _on_back(self) -> None:
        assert self.away_since is not None
        logger.warning("The database is back after %.1f s", time.monotonic() - self.away_since)
        super()._on_back()
        self._on_return()


def _is_blocked(error: Exception) -> bool:
    return isinstance(cause_of(error), _QueuedBehind | errors.LockNotAvailable | errors.DeadlockDetected)


def _is_conflict(error: Exception) -> bool:
    """Whether another transaction may have added or deleted a row since the job looked. It sees that when run again."""
    return isinstance(cause_of(error), errors.UniqueViolation | errors.ForeignKeyViolation)
