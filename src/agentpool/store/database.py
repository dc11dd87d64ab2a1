"""`Database`: functions that run in transactions on threads, with all pending writes committed together."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator
from contextvars import ContextVar
from pathlib import Path
from typing import Concatenate, ParamSpec, Self, TypeVar

from sqlalchemy import Connection

from agentpool.errors import Unavailable
from agentpool.store.jobs import JOB, DatabaseJob, DatabaseReader, JobMode, JobQueue, ReaderPool

P = ParamSpec("P")
R = TypeVar("R")

DATABASE_AWAY = "The database is away. Try again in a moment."
NOT_RUNNING = "The pool is not running. Use it inside `async with pool:`."

PROBE_TIMEOUT = 2
"""Seconds within which a database must commit a write to count as working."""

NEW_RUNS = "arrivals"
"""The topic of new runs. A session's topic is its id."""

NEW_INTERRUPTS = "waits"
"""The topic of new interrupts. Closing an interrupt is announced under its session's topic."""

TOPICS = "agentpool.topics"
"""A database that publishes topics keeps a set under this key of `Connection.info`."""

_waits_for_server = ContextVar("waits_for_server", default=False)


@contextlib.contextmanager
def wait_for_database() -> Generator[None]:
    """Work submitted inside this block waits out an outage. Other work fails at once with `Unavailable`."""
    token = _waits_for_server.set(True)
    try:
        yield
    finally:
        _waits_for_server.reset(token)


class Database(ABC):
    """Runs functions that take a connection, each as if in a transaction of its own.

    A function that writes must lock what its write depends on, as `agentpool.store.locks` describes. What it has locked
    and then read stays true until it commits. Writes that take the same lock run in the order of their submission.

    A function that reads sees one snapshot, with every write that had finished when it was submitted. Reads run beside
    writes and beside each other.

    A function may run again, so it must have no effect outside the database. It is committed at most once, even if
    its caller is cancelled. It must not catch a statement's error, after which PostgreSQL refuses further statements.
    """

    path: Path | None = None
    """The database's file, if it has one."""
    is_server = False

    def __init__(self) -> None:
        self.on_change: Callable[[], None] = lambda: None
        """Called on the event loop soon after another process has written."""
        self.on_topics: Callable[[Collection[str]], None] = lambda topics: self.on_change()
        """Called instead of `on_change` if the database knows the change's topics. See `announce`."""
        self.on_run_end: Callable[[str, str], None] = lambda node, status: None
        """Called on the event loop with the arguments of `record_run_end`, once their transaction is committed."""
        self.waits_for_server = True
        """If False, `wait_for_database` has no effect, even on work that is already waiting. Cleared at shutdown."""
        self.is_starting_daemon = False
        """While True, opening a SQLite file and all work on it wait out an outage."""
        self._jobs: JobQueue | None = None
        self._readers: ReaderPool | None = None
        self._probe: asyncio.Future[None] | None = None
        self._repeated: tuple[Callable[[Connection], object], float] | None = None

    @property
    def location(self) -> str | None:
        """The path or the URL, without any password. None for a database in memory."""
        return self.path and str(self.path)

    @property
    @abstractmethod
    def outage(self) -> str | None:
        """Why the database takes no writes, if that is known. The outage has then been logged once."""

    @property
    def is_shared(self) -> bool:
        """Whether other processes may be using the database."""
        return True

    @property
    def is_unreachable(self) -> bool:
        return self.outage is not None

    @abstractmethod
    def inspect(self) -> str | None:
        """The stored schema's revision, or None if there is none yet. This blocks, and creates and changes nothing.

        Raises:
            Unavailable: The database could not be opened, or not be written.
        """

    async def check_writable(self) -> None:
        """Raises `Unavailable`, with the reason, unless a write is committed soon. Callers share one write."""
        if outage := self.outage:
            raise Unavailable(outage)
        if self._probe is None or self._probe.done():
            self._probe = self.write(self._write_probe)
            self._probe.add_done_callback(lambda probe: probe.exception())  # its callers may have given up
        done, _ = await asyncio.wait([self._probe], timeout=PROBE_TIMEOUT)
        if not done:
            raise Unavailable(f"The database has not finished a write within {PROBE_TIMEOUT} s.")
        done.pop().result()

    def read(self, work: Callable[Concatenate[Connection, P], R], *args: P.args, **kw: P.kwargs) -> asyncio.Future[R]:
        return self._submit(lambda connection: work(connection, *args, **kw), "read")

    def write(self, work: Callable[Concatenate[Connection, P], R], *args: P.args, **kw: P.kwargs) -> asyncio.Future[R]:
        """Commit the work, so that it survives a crash of this process."""
        return self._submit(lambda connection: work(connection, *args, **kw), "write")

    def sync(self, work: Callable[Concatenate[Connection, P], R], *args: P.args, **kw: P.kwargs) -> asyncio.Future[R]:
        """Commit the work and flush it to the disk, so that it survives a power cut too."""
        return self._submit(lambda connection: work(connection, *args, **kw), "sync")

    def exclusive(self, work: Callable[[Connection], R]) -> asyncio.Future[R]:
        """Run work between two transactions of the writer, as `VACUUM` needs. On PostgreSQL it is like `write`."""
        return self._submit(work, "exclusive")

    def repeat(self, work: Callable[[Connection], object] | None, interval: float = 0) -> None:
        """Commit `work` every `interval` seconds, even while the event loop is blocked. None stops it.

        The work may write only rows of its own, since it runs without locks.
        """
        self._repeated = work and (work, interval)

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        connection = await asyncio.to_thread(self._connect)
        self._jobs = JobQueue()
        self._thread = threading.Thread(target=self._serve, args=(connection, self._jobs), name="store", daemon=True)
        self._thread.start()
        if readers := self._new_readers():
            self._readers = ReaderPool(readers, self._report, self._jobs.put)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if (jobs := self._jobs) is not None:
            self._jobs = None
            await asyncio.to_thread(self._close, jobs)

    def _close(self, jobs: JobQueue) -> None:
        if self._readers:
            self._readers.close()
        jobs.put(None)
        self._thread.join()

    @abstractmethod
    def _connect(self) -> Connection:
        """Open the database and bring its schema up to date, or raise `Unavailable`."""

    @abstractmethod
    def _serve(self, connection: Connection, jobs: JobQueue) -> None:
        """Run and report jobs until the queue yields None, then close the connection."""

    @abstractmethod
    def _new_readers(self) -> list[DatabaseReader]:
        """One for each thread that runs reads. With none, the writer runs them."""

    @abstractmethod
    def _write_probe(self, connection: Connection) -> None:
        """Make a write that changes nothing, and that fails or waits if a run's write would."""

    def _submit(self, work: Callable[[Connection], R], mode: JobMode) -> asyncio.Future[R]:
        if self._jobs is None:
            raise Unavailable(NOT_RUNNING)
        future: asyncio.Future[R] = self._loop.create_future()
        waits_for_server = self.waits_for_server and _waits_for_server.get()
        if self.is_server and not waits_for_server and self.is_unreachable:  # trying would take until a timeout
            future.set_exception(Unavailable(DATABASE_AWAY))
        else:
            jobs = self._readers.jobs if self._readers and mode == "read" else self._jobs
            jobs.put(DatabaseJob(work, mode, future, waits_for_server))
        return future

    def _report(self, batch: list[DatabaseJob]) -> None:
        self._loop.call_soon_threadsafe(_resolve_futures, batch, self.on_run_end)


def record_run_end(connection: Connection, node: str, status: str) -> None:
    """Record for the metrics that this transaction ends a run which is not executing, and so cannot report it."""
    job: DatabaseJob = connection.info[JOB]
    job.ended_runs = (*job.ended_runs, (node, status))


def _resolve_futures(batch: list[DatabaseJob], on_run_end: Callable[[str, str], None]) -> None:
    for job in batch:
        for ended_run in () if job.error else job.ended_runs:
            on_run_end(*ended_run)
        if job.future is None or job.future.cancelled():
            continue
        if job.error:
            job.future.set_exception(job.error)
        else:
            job.future.set_result(job.result)


def announce(connection: Connection, *topics: str) -> None:
    """Name what this transaction changes, so that other processes wake only the followers that it concerns.

    A transaction that announces no topic wakes all followers.
    """
    if (announced := connection.info.get(TOPICS)) is not None:
        announced.update(topics)
