"""`Database`: transactions that one thread runs, committing all pending work together."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar

from sqlalchemy import Connection

from agentpool.errors import Unavailable

P = ParamSpec("P")
R = TypeVar("R")
JobMode = Literal["read", "append", "write", "sync"]

DATABASE_AWAY = "The database is away. Try again in a moment."
NOT_RUNNING = "The pool is not running. Use it inside `async with pool:`."

NEW_RUNS = "arrivals"
"""The topic of new runs. A session's topic is its id."""

NEW_INTERRUPTS = "waits"
"""The topic of new interrupts. Closing an interrupt is announced under its session's topic."""

TOPICS = "agentpool.topics"
"""A database that publishes topics keeps a set under this key of `Connection.info`."""

_JOB = "job"
_waits_for_server = ContextVar("waits_for_server", default=False)


@dataclass(slots=True)
class DatabaseJob:
    """A function to run in a transaction, and its result or error."""

    work: Callable[[Connection], Any]
    mode: JobMode
    future: asyncio.Future[Any] | None = None
    waits_for_server: bool = False
    """Whether the job outlasts an outage. See `wait_for_database`."""
    result: Any = None
    error: Exception | None = None
    ended_runs: Sequence[tuple[str, str]] = ()

    def run(self, connection: Connection) -> None:
        connection.info[_JOB], self.ended_runs = self, ()
        self.result = self.work(connection)


JobQueue = queue.SimpleQueue[DatabaseJob | None]
"""None tells the thread to stop."""


@contextlib.contextmanager
def wait_for_database() -> Generator[None]:
    """Work submitted inside this block waits out an outage. Other work fails at once with `Unavailable`."""
    token = _waits_for_server.set(True)
    try:
        yield
    finally:
        _waits_for_server.reset(token)


class Database(ABC):
    """Runs functions that take a connection, in order, each as if in a transaction of its own.

    A function that writes has exclusive access among all processes: what it has read stays true until it commits, and
    rows are numbered in commit order. A function that reads sees one snapshot, which may include appends that were
    submitted later.

    A function may run twice, so it must have no effect outside the database. It is committed at most once, even if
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
        self._jobs: JobQueue | None = None
        self._repeated: tuple[Callable[[Connection], object], float] | None = None

    @property
    def location(self) -> str | None:
        """The path or the URL, without any password. None for a database in memory."""
        return self.path and str(self.path)

    @property
    def is_unreachable(self) -> bool:
        """Whether the server is known to be unreachable. The outage has then been logged once."""
        return False

    def read(self, work: Callable[Concatenate[Connection, P], R], *args: P.args, **kw: P.kwargs) -> asyncio.Future[R]:
        return self._submit(lambda connection: work(connection, *args, **kw), "read")

    def write(self, work: Callable[Concatenate[Connection, P], R], *args: P.args, **kw: P.kwargs) -> asyncio.Future[R]:
        """Commit the work, so that it survives a crash of this process."""
        return self._submit(lambda connection: work(connection, *args, **kw), "write")

    def sync(self, work: Callable[Concatenate[Connection, P], R], *args: P.args, **kw: P.kwargs) -> asyncio.Future[R]:
        """Commit the work and flush it to the disk, so that it survives a power cut too."""
        return self._submit(lambda connection: work(connection, *args, **kw), "sync")

    def append(self, work: Callable[Concatenate[Connection, P], R], *args: P.args, **kw: P.kwargs) -> asyncio.Future[R]:
        """Like `write`, for work on runs that this process owns. Other processes may append at the same time."""
        return self._submit(lambda connection: work(connection, *args, **kw), "append")

    def repeat(self, work: Callable[[Connection], object] | None, interval: float = 0) -> None:
        """Commit `work` every `interval` seconds, even while the event loop is blocked. None stops it.

        The work may write only rows of its own, since it may run without exclusive access.
        """
        self._repeated = work and (work, interval)

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        connection = await asyncio.to_thread(self._connect)
        self._jobs = JobQueue()
        self._thread = threading.Thread(target=self._serve, args=(connection, self._jobs), name="store", daemon=True)
        self._thread.start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None
            await asyncio.to_thread(self._thread.join)

    @abstractmethod
    def _connect(self) -> Connection:
        """Open the database and bring its schema up to date, or raise `Unavailable`."""

    @abstractmethod
    def _serve(self, connection: Connection, jobs: JobQueue) -> None:
        """Run and report jobs until the queue yields None, then close the connection."""

    def _submit(self, work: Callable[[Connection], R], mode: JobMode) -> asyncio.Future[R]:
        if self._jobs is None:
            raise Unavailable(NOT_RUNNING)
        future: asyncio.Future[R] = self._loop.create_future()
        waits_for_server = self.waits_for_server and _waits_for_server.get()
        if not waits_for_server and self.is_unreachable:
            future.set_exception(Unavailable(DATABASE_AWAY))
        else:
            self._jobs.put(DatabaseJob(work, mode, future, waits_for_server))
        return future

    def _report(self, batch: list[DatabaseJob]) -> None:
        self._loop.call_soon_threadsafe(_resolve_futures, batch, self.on_run_end)


def take_jobs(jobs: JobQueue, timeout: float) -> tuple[list[DatabaseJob], bool]:
    """Wait for a job, then take all that are queued. Also return whether the queue has ended."""
    taken: list[DatabaseJob | None] = []
    with contextlib.suppress(queue.Empty):
        taken.append(jobs.get(timeout=timeout))
        while not jobs.empty():
            taken.append(jobs.get())
    batch = [job for job in taken if job]
    return batch, len(batch) < len(taken)


def record_run_end(connection: Connection, node: str, status: str) -> None:
    """Record for the metrics that this transaction ends a run which is not executing, and so cannot report it."""
    job: DatabaseJob = connection.info[_JOB]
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
