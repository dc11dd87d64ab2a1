"""Transactions on SQLite, run by one thread that commits all waiting work together."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import sqlite3
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar

from sqlalchemy import Connection, NullPool, create_engine
from sqlalchemy.exc import DBAPIError, IntegrityError, StatementError

from agentpool.errors import AgentPoolError, Unavailable
from agentpool.store import migrations

P = ParamSpec("P")
R = TypeVar("R")
Mode = Literal["read", "write", "sync"]

LOCK_TIMEOUT = 30
POLL_INTERVAL = 0.05


@dataclass(slots=True)
class _Job:
    work: Callable[[Connection], Any]
    mode: Mode
    future: asyncio.Future[Any] | None = None
    result: Any = None
    error: Exception | None = None


class Database:
    """Runs functions over a connection, each as if in a transaction of its own, in the order given.

    A function may be run twice, so it must have no effect outside the database. Once given, it is run even if
    its caller is cancelled.
    """

    def __init__(self, path: Path | None) -> None:
        """Without a path, the database is in memory."""
        self.path = path
        self.on_change: Callable[[], None] = lambda: None
        """Called on the event loop soon after another process has written."""
        self._jobs: queue.SimpleQueue[_Job | None] | None = None
        self._repeated: tuple[Callable[[Connection], object], float] | None = None

    def read(self, work: Callable[Concatenate[Connection, P], R], *args: P.args, **kw: P.kwargs) -> asyncio.Future[R]:
        return self._submit(lambda connection: work(connection, *args, **kw), "read")

    def write(self, work: Callable[Concatenate[Connection, P], R], *args: P.args, **kw: P.kwargs) -> asyncio.Future[R]:
        """Commit, so that it survives the end of this process."""
        return self._submit(lambda connection: work(connection, *args, **kw), "write")

    def sync(self, work: Callable[Concatenate[Connection, P], R], *args: P.args, **kw: P.kwargs) -> asyncio.Future[R]:
        """Commit to the disk, so that it survives a power cut too."""
        return self._submit(lambda connection: work(connection, *args, **kw), "sync")

    def repeat(self, work: Callable[[Connection], object] | None, interval: float = 0) -> None:
        """Commit `work` every `interval` seconds, even while the event loop is blocked. None stops that."""
        self._repeated = work and (work, interval)

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        connection = await asyncio.to_thread(self._connect)
        self._jobs = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, args=(connection, self._jobs), name="store", daemon=True)
        self._thread.start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None
            await asyncio.to_thread(self._thread.join)

    def _submit(self, work: Callable[[Connection], R], mode: Mode) -> asyncio.Future[R]:
        if self._jobs is None:
            raise Unavailable("The pool is not running. Use it inside `async with pool:`.")
        future: asyncio.Future[R] = self._loop.create_future()
        self._jobs.put(_Job(work, mode, future))
        return future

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

    def _serve(self, connection: Connection, jobs: queue.SimpleQueue[_Job | None]) -> None:
        version, next_poll, last_repeat = None, 0.0, time.monotonic()
        with connection:
            while True:
                waiting: list[_Job | None] = []
                with contextlib.suppress(queue.Empty):
                    waiting.append(jobs.get(timeout=POLL_INTERVAL))
                    while not jobs.empty():
                        waiting.append(jobs.get())
                if batch := [job for job in waiting if job]:
                    self._transact(connection, batch)
                    self._loop.call_soon_threadsafe(_report, batch)
                if len(batch) < len(waiting):
                    return
                if (repeated := self._repeated) and time.monotonic() - last_repeat >= repeated[1]:
                    last_repeat = time.monotonic()
                    self._transact(connection, [_Job(repeated[0], "write")])
                if time.monotonic() >= next_poll:
                    next_poll = time.monotonic() + POLL_INTERVAL
                    version = self._poll(version)

    def _poll(self, known: int | None) -> int | None:
        try:
            (version,) = self._driver.execute("PRAGMA data_version").fetchone()
        except sqlite3.Error:
            return known
        if version != known:
            self._loop.call_soon_threadsafe(self.on_change)
        return version

    def _transact(self, connection: Connection, batch: list[_Job]) -> None:
        modes = {job.mode for job in batch}
        try:
            if "sync" in modes:
                self._driver.execute("PRAGMA synchronous = FULL")
            try:
                with connection.begin():
                    self._driver.execute("BEGIN" if modes == {"read"} else "BEGIN IMMEDIATE")
                    for job in batch:
                        job.result = job.work(connection)
            finally:
                if "sync" in modes:
                    self._driver.execute("PRAGMA synchronous = NORMAL")
        except Exception as error:
            if len(batch) == 1:
                batch[0].error = _explain(error)
            else:  # one job's failure must not be the others'
                for job in batch:
                    self._transact(connection, [job])


def _report(batch: list[_Job]) -> None:
    for job in batch:
        if job.future is None or job.future.cancelled():
            continue
        if job.error:
            job.future.set_exception(job.error)
        else:
            job.future.set_result(job.result)


def _explain(error: Exception) -> Exception:
    if isinstance(error, StatementError) and isinstance(error.orig, AgentPoolError):  # a column refused a value
        return error.orig
    cause = error.orig if isinstance(error, DBAPIError) and not isinstance(error, IntegrityError) else error
    return Unavailable(f"The database failed: {cause}.") if isinstance(cause, sqlite3.Error) else error
