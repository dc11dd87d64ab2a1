"""The store in a SQLite file, which the processes of one machine can share."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import shutil
import sqlite3
import time
from pathlib import Path
from typing import Any, Self

from sqlalchemy import Connection, NullPool, create_engine
from sqlalchemy.exc import DBAPIError, StatementError

from agentpool.errors import AgentPoolError, Unavailable
from agentpool.store import migrations
from agentpool.store.database import Database
from agentpool.store.jobs import MAX_OUTAGE, DatabaseJob, DatabaseReader, JobMode, JobQueue, take_jobs
from agentpool.store.statements import DRIVER, cause_of

logger = logging.getLogger(__name__)

LOCK_TIMEOUT = 30
"""Seconds for which a process that opens the file waits for another's lock. A daemon waits until it is free."""
LOCKED_AFTER = 5
"""Seconds after which another process's lock counts as an outage."""
RETRY_INTERVAL = 0.5
POLL_INTERVAL = 0.05
SHARED_FOR = 10
"""Seconds after another process's write for which the file counts as shared. Its heartbeats come more often."""
READERS = 4
MIN_FREE_BYTES = 2**20
"""With less free space a disk still counts as full, although a small write may fit."""

_LOCKED = "The database is locked by another process."
_OUTAGES = {
    sqlite3.SQLITE_BUSY: _LOCKED,
    sqlite3.SQLITE_FULL: "The database's disk is full.",
    sqlite3.SQLITE_IOERR: "The database's file cannot be written.",
}


class SqliteDatabase(Database):
    def __init__(self, path: Path | None) -> None:
        """Without a path, the database is in memory."""
        super().__init__()
        self.path = path
        self._outage: str | None = None
        self._outage_began = self._shared_until = 0.0
        self._paused: list[DatabaseJob] = []
        """The jobs that wait for the outage to end."""

    @property
    def outage(self) -> str | None:
        return self._outage

    @property
    def is_shared(self) -> bool:
        return time.monotonic() < self._shared_until

    def inspect(self) -> str | None:
        if self.path is None:
            return None
        try:
            folder = next(parent for parent in self.path.parents if parent.exists())
            for path in (folder, self.path) if self.path.exists() else (folder,):
                if not (os.access(path, os.W_OK) and folder.is_dir()):
                    raise Unavailable(f"{path} cannot be written.")
            if shutil.disk_usage(folder).free < MIN_FREE_BYTES:
                raise Unavailable("its disk is full.")
            if not self.path.exists():
                return None
            # Without a write-ahead log no process has it open, and a reader would leave a new log behind.
            mode = "mode=ro" if Path(f"{self.path}-wal").exists() else "immutable=1"
            with _open(f"{self.path.as_uri()}?{mode}", uri=True) as connection:
                return migrations.stored_revision(connection)
        except (OSError, sqlite3.Error, DBAPIError, Unavailable) as error:
            raise Unavailable(f"Cannot open the database {self.path}: {cause_of(error)}") from error

    async def __aenter__(self) -> Self:
        began = time.monotonic()
        while True:
            try:
                await super().__aenter__()
            except Unavailable as error:
                outage, waited = _outage_of(error.__cause__), time.monotonic() - began
                if not (outage and (self.is_starting_daemon or (outage == _LOCKED and waited < LOCK_TIMEOUT))):
                    raise
                if waited >= LOCKED_AFTER and outage != self._outage:
                    logger.warning("%s Waiting to open it.", outage)
                    self._outage = outage
                await asyncio.sleep(POLL_INTERVAL)
            else:
                self._outage = None
                return self

    def _connect(self) -> Connection:
        try:
            with contextlib.ExitStack() as on_failure:
                if self.path:
                    self.path.parent.mkdir(parents=True, exist_ok=True)
                    with contextlib.suppress(FileExistsError):
                        self.path.touch(0o600, exist_ok=False)
                connection = on_failure.enter_context(_open(self.path or ":memory:"))
                self._driver: sqlite3.Connection = connection.info[DRIVER]
                self._wait_for_locks(RETRY_INTERVAL)
                self._driver.execute("BEGIN IMMEDIATE")
                migrations.upgrade(connection)
                connection.commit()
                self._driver.execute("PRAGMA journal_mode = WAL").fetchall()
                self._driver.execute("PRAGMA synchronous = NORMAL")
                self._driver.execute("PRAGMA foreign_keys = ON")
                self._wait_for_locks(LOCKED_AFTER)
                on_failure.pop_all()
                return connection
        except (OSError, sqlite3.Error, DBAPIError, Unavailable) as error:
            raise Unavailable(f"Cannot open the database {self.path}: {cause_of(error)}") from error

    def _new_readers(self) -> list[DatabaseReader]:
        return [SqliteReader(self.path) for _ in range(READERS)] if self.path else []

    def _write_probe(self, connection: Connection) -> None:
        self._driver.execute("PRAGMA user_version = 0")

    def _wait_for_locks(self, seconds: float) -> None:
        self._driver.execute(f"PRAGMA busy_timeout = {seconds * 1000:.0f}")

    def _serve(self, connection: Connection, jobs: JobQueue) -> None:
        version, next_poll, next_retry, last_repeat = None, 0.0, 0.0, time.monotonic()
        with connection:
            while True:
                batch, closing = take_jobs(jobs, POLL_INTERVAL)
                if closing:
                    self.waits_for_server = False
                if self._outage and (closing or time.monotonic() >= next_retry):
                    self._retry(connection)
                    next_retry = time.monotonic() + RETRY_INTERVAL
                if batch:
                    self._commit(connection, batch)
                if closing:
                    return
                if (repeated := self._repeated) and time.monotonic() - last_repeat >= repeated[1]:
                    last_repeat = time.monotonic()
                    self._transact(connection, [DatabaseJob(repeated[0], "write")])
                if time.monotonic() >= next_poll:
                    next_poll = time.monotonic() + POLL_INTERVAL
                    version = self._poll_for_changes(version)

    def _commit(self, connection: Connection, batch: list[DatabaseJob]) -> None:
        """Run and report the jobs, except those that wait out an outage."""
        if self._paused:  # a job that can wait must not overtake those that already do
            batch = self._pause(batch, batch)
        if batch and (stopped := self._transact(connection, batch)):
            batch = self._pause(batch, stopped)
        self._report(batch)

    def _pause(self, batch: list[DatabaseJob], stopped: list[DatabaseJob]) -> list[DatabaseJob]:
        """Keep those of the stopped jobs that can wait, and return the rest of the batch."""
        willing = (job for job in stopped if job.waits_for_server or self.is_starting_daemon)
        paused = {job for job in willing if self.waits_for_server and job.age < MAX_OUTAGE}
        self._paused += [job for job in batch if job in paused]
        return [job for job in batch if job not in paused]

    def _retry(self, connection: Connection) -> None:
        """Try the paused jobs again, and end the outage if the file takes writes."""
        batch, self._paused = self._paused, []
        probes = [DatabaseJob(self._write_probe, "write")] if self._has_free_space() else []
        if batch or probes:
            self._commit(connection, batch + probes)
        if probes and not (probes[0].error or self._paused):  # only an outage's retries run paused jobs
            logger.warning("The database takes writes again after %.1f s", time.monotonic() - self._outage_began)
            self._outage = None
            self._wait_for_locks(LOCKED_AFTER)
            self._loop.call_soon_threadsafe(self.on_change)

    def _has_free_space(self) -> bool:
        try:
            return not self.path or shutil.disk_usage(self.path).free >= MIN_FREE_BYTES
        except OSError:
            return False

    def _begin_outage(self, reason: str) -> None:
        if self._outage is None:
            logger.warning("%s Runs are paused, and new ones are refused.", reason)
            self._outage_began = time.monotonic()
            self._wait_for_locks(POLL_INTERVAL)
        self._outage = reason

    def _poll_for_changes(self, known: int | None) -> int | None:
        try:
            (version,) = self._driver.execute("PRAGMA data_version").fetchone()
        except sqlite3.Error:
            return known
        if version != known:
            if known is not None:
                self._shared_until = time.monotonic() + SHARED_FOR
            self._loop.call_soon_threadsafe(self.on_change)
        return version

    def _transact(self, connection: Connection, batch: list[DatabaseJob]) -> list[DatabaseJob]:
        """Give each job its result or its error. Return those that failed because the file takes no writes."""
        modes: set[JobMode] = {job.mode for job in batch}
        if "exclusive" not in modes or len(batch) == 1:
            try:
                self._run(connection, batch, modes)
            except Exception as error:
                if outage := _outage_of(error):
                    self._begin_outage(outage)
                    for job in batch:
                        job.error = Unavailable(f"{outage} Try again in a moment.")
                    return batch
                if len(batch) == 1:
                    batch[0].error = _translate_error(error)
                    return []
            else:
                return []
        # Each job runs alone, so that one failure does not undo the others.
        return [stopped for job in batch for stopped in self._transact(connection, [job])]

    def _run(self, connection: Connection, batch: list[DatabaseJob], modes: set[JobMode]) -> None:
        if "sync" in modes:
            self._driver.execute("PRAGMA synchronous = FULL")
        try:
            with self._driver:
                if "exclusive" not in modes:
                    self._driver.execute("BEGIN" if modes == {"read"} else "BEGIN IMMEDIATE")
                for job in batch:
                    job.error = None
                    job.run(connection)
        finally:
            if "sync" in modes:
                self._driver.execute("PRAGMA synchronous = NORMAL")


class _ReadConnection(sqlite3.Connection):
    """Remembers its cursors. One that was not read to its end would keep later reads on its old snapshot."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._cursors: list[sqlite3.Cursor] = []

    def cursor(self, *args: Any, **options: Any) -> Any:
        self._cursors.append(cursor := super().cursor())
        return cursor

    def close_cursors(self) -> None:
        while self._cursors:
            self._cursors.pop().close()


class SqliteReader(DatabaseReader):
    """In WAL mode a read waits for no write, of this process or of another."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._connection: Connection | None = None

    def run(self, job: DatabaseJob) -> bool:
        if self._connection is None:
            try:
                self._connection = _open(f"{self._path.absolute().as_uri()}?mode=rw", factory=_ReadConnection, uri=True)
            except DBAPIError:  # as when the process is out of file descriptors
                return False
            self._connection.info[DRIVER].execute("PRAGMA query_only = ON")
        driver: _ReadConnection = self._connection.info[DRIVER]
        try:
            with driver:
                driver.execute("BEGIN")
                job.run(self._connection)
        except Exception as error:
            job.error = _translate_error(error)
        driver.close_cursors()
        return True

    def rest(self) -> None:
        """Each job has ended its own transaction."""

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()


def _open(file: Path | str, **options: Any) -> Connection:
    def open_file() -> sqlite3.Connection:
        # No isolation level: the driver must not begin transactions by itself.
        return sqlite3.connect(file, LOCK_TIMEOUT, isolation_level=None, check_same_thread=False, **options)

    connection = create_engine("sqlite://", creator=open_file, poolclass=NullPool, hide_parameters=True).connect()
    connection.info[DRIVER] = connection.connection.driver_connection
    return connection


def _outage_of(error: BaseException | None) -> str | None:
    primary_code = getattr(error and cause_of(error), "sqlite_errorcode", 0) & 0xFF
    return _OUTAGES.get(primary_code)


def _translate_error(error: Exception) -> Exception:
    if isinstance(error, StatementError) and isinstance(error.orig, AgentPoolError):  # a column refused a value
        return error.orig
    cause = cause_of(error)
    if isinstance(cause, sqlite3.Error) and not isinstance(cause, sqlite3.IntegrityError):
        return Unavailable(f"The database failed: {cause}.")
    return error
