"""The store in a SQLite file, which the processes of one machine can share."""

from __future__ import annotations

import contextlib
import sqlite3
import time
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, NullPool, create_engine
from sqlalchemy.exc import DBAPIError, StatementError

from agentpool.errors import AgentPoolError, Unavailable
from agentpool.store import migrations
from agentpool.store.database import Database, DatabaseJob, JobQueue, take_jobs
from agentpool.store.statements import DRIVER

LOCK_TIMEOUT = 30
POLL_INTERVAL = 0.05


class SqliteDatabase(Database):
    def __init__(self, path: Path | None) -> None:
        """Without a path, the database is in memory."""
        super().__init__()
        self.path = path

    def _connect(self) -> Connection:
        def open_file() -> sqlite3.Connection:
            # No isolation level: the driver must not begin transactions by itself.
            return sqlite3.connect(self.path or ":memory:", LOCK_TIMEOUT, isolation_level=None, check_same_thread=False)

        try:
            with contextlib.ExitStack() as on_failure:
                if self.path:
                    self.path.parent.mkdir(parents=True, exist_ok=True)
                    with contextlib.suppress(FileExistsError):
                        self.path.touch(0o600, exist_ok=False)
                engine = create_engine("sqlite://", creator=open_file, poolclass=NullPool, hide_parameters=True)
                connection = on_failure.enter_context(engine.connect())
                self._driver: Any = connection.connection.driver_connection
                connection.info[DRIVER] = self._driver
                self._driver.execute("BEGIN IMMEDIATE")
                migrations.upgrade(connection)
                connection.commit()
                self._use_write_ahead_log()
                self._driver.execute("PRAGMA foreign_keys = ON")
                on_failure.pop_all()
                return connection
        except (OSError, sqlite3.Error, DBAPIError, Unavailable) as error:
            reason = error.orig if isinstance(error, DBAPIError) else error
            raise Unavailable(f"Cannot open the database {self.path}: {reason}") from error

    def _use_write_ahead_log(self) -> None:
        # SQLite does not wait for this lock by itself, and processes that start together compete for it.
        deadline = time.monotonic() + LOCK_TIMEOUT
        while True:
            try:
                self._driver.execute("PRAGMA journal_mode = WAL").fetchall()
                self._driver.execute("PRAGMA synchronous = NORMAL")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def _serve(self, connection: Connection, jobs: JobQueue) -> None:
        version, next_poll, last_repeat = None, 0.0, time.monotonic()
        with connection:
            while True:
                batch, closing = take_jobs(jobs, POLL_INTERVAL)
                if batch:
                    self._transact(connection, batch)
                    self._report(batch)
                if closing:
                    return
                if (repeated := self._repeated) and time.monotonic() - last_repeat >= repeated[1]:
                    last_repeat = time.monotonic()
                    self._transact(connection, [DatabaseJob(repeated[0], "write")])
                if time.monotonic() >= next_poll:
                    next_poll = time.monotonic() + POLL_INTERVAL
                    version = self._poll_for_changes(version)

    def _poll_for_changes(self, known: int | None) -> int | None:
        try:
            (version,) = self._driver.execute("PRAGMA data_version").fetchone()
        except sqlite3.Error:
            return known
        if version != known:
            self._loop.call_soon_threadsafe(self.on_change)
        return version

    def _transact(self, connection: Connection, batch: list[DatabaseJob]) -> None:
        modes = {job.mode for job in batch}
        try:
            if "sync" in modes:
                self._driver.execute("PRAGMA synchronous = FULL")
            try:
                with self._driver:
                    self._driver.execute("BEGIN" if modes == {"read"} else "BEGIN IMMEDIATE")
                    for job in batch:
                        job.run(connection)
            finally:
                if "sync" in modes:
                    self._driver.execute("PRAGMA synchronous = NORMAL")
        except Exception as error:
            if len(batch) == 1:
                batch[0].error = _translate_error(error)
            else:  # retry each job alone, so that one failure does not undo the others
                for job in batch:
                    self._transact(connection, [job])


def _translate_error(error: Exception) -> Exception:
    if isinstance(error, StatementError) and isinstance(error.orig, AgentPoolError):  # a column refused a value
        return error.orig
    cause = error.orig if isinstance(error, DBAPIError) else error
    if isinstance(cause, sqlite3.Error) and not isinstance(cause, sqlite3.IntegrityError):
        return Unavailable(f"The database failed: {cause}.")
    return error
