"""Transactions, run by one thread that commits all waiting work together."""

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
Mode = Literal["read", "append", "write", "sync"]

AWAY = "The database is away. Try again in a moment."
NOT_RUNNING = "The pool is not running. Use it inside `async with pool:`."

_JOB = "job"
_patient = ContextVar("patient", default=False)


@dataclass(slots=True)
class DatabaseJob:
    work: Callable[[Connection], Any]
    mode: Mode
    future: asyncio.Future[Any] | None = None
    patient: bool = False
    result: Any = None
    error: Exception | None = None
    endings: Sequence[tuple[str, str]] = ()

    def run(self, connection: Connection) -> None:
        connection.info[_JOB], self.endings = self, ()
        self.result = self.work(connection)


Jobs = queue.SimpleQueue[DatabaseJob | None]
"""None ends it."""


@contextlib.contextmanager
def wait_for_database() -> Generator[None]:
    """Work given in here waits for a database server that is away. Other work fails at once, with `Unavailable`."""
    token = _patient.set(True)
    try:
        yield
    finally:
        _patient.reset(token)


class Database(ABC):
    """Runs functions over a connection, each as if in a transaction of its own, in the order given.

    A function that writes has the database to itself, among all processes: what it has read stays true until it
    commits, and rows are numbered in the order of their commits. One that reads sees a single moment, which
    may lie after appends that were given later.

    A function may be run twice, so it must have no effect outside the database. It is committed at most once, even if
    its caller is cancelled. It must not catch a statement's error, after which PostgreSQL refuses the rest.
    """

    path: Path | None = None
    """The file, if the database is one."""
    is_server = False

    def __init__(self) -> None:
        self.on_change: Callable[[], None] = lambda: None
        """Called on the event loop soon after another process has written."""
        self.on_news: Callable[[Collection[str]], None] = lambda topics: self.on_change()
        """Called in its place if the database can tell what the change is about. See `change_topics`."""
        self.on_ending: Callable[[str, str], None] = lambda node, status: None
        """Called on the event loop with what `note_ending` was given, once that is committed."""
        self.waits = True
        """Once this is cleared, `wait_for_database` has no effect, also on work that is already waiting."""
        self._jobs: Jobs | None = None
        self._repeated: tuple[Callable[[Connection], object], float] | None = None

    @property
    def location(self) -> str | None:
        """Where it is, without any password, or None if it ends with this process."""
        return self.path and str(self.path)

    @property
    def is_away(self) -> bool:
        """Whether the server is known not to answer. The log has said so, once."""
        return False

    def read(self, work: Callable[Concatenate[Connection, P], R], *args: P.args, **kw: P.kwargs) -> asyncio.Future[R]:
        return self._submit(lambda connection: work(connection, *args, **kw), "read")

    def write(self, work: Callable[Concatenate[Connection, P], R], *args: P.args, **kw: P.kwargs) -> asyncio.Future[R]:
        """Commit, so that it survives the end of this process."""
        return self._submit(lambda connection: work(connection, *args, **kw), "write")

    def sync(self, work: Callable[Concatenate[Connection, P], R], *args: P.args, **kw: P.kwargs) -> asyncio.Future[R]:
        """Commit to the disk, so that it survives a power cut too."""
        return self._submit(lambda connection: work(connection, *args, **kw), "sync")

    def append(self, work: Callable[Concatenate[Connection, P], R], *args: P.args, **kw: P.kwargs) -> asyncio.Future[R]:
        """Like `write`, for work on runs that this process owns. Other processes may append at the same time."""
        return self._submit(lambda connection: work(connection, *args, **kw), "append")

    def repeat(self, work: Callable[[Connection], object] | None, interval: float = 0) -> None:
        """Commit `work` every `interval` seconds, even while the event loop is blocked. None stops that.

        It may write only rows of its own, since it need not have the database to itself.
        """
        self._repeated = work and (work, interval)

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        connection = await asyncio.to_thread(self._connect)
        self._jobs = Jobs()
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
    def _serve(self, connection: Connection, jobs: Jobs) -> None:
        """Run and report the jobs until they end, and close the connection."""

    def _submit(self, work: Callable[[Connection], R], mode: Mode) -> asyncio.Future[R]:
        if self._jobs is None:
            raise Unavailable(NOT_RUNNING)
        future: asyncio.Future[R] = self._loop.create_future()
        patient = self.waits and _patient.get()
        if not patient and self.is_away:
            future.set_exception(Unavailable(AWAY))
        else:
            self._jobs.put(DatabaseJob(work, mode, future, patient))
        return future

    def _report(self, batch: list[DatabaseJob]) -> None:
        self._loop.call_soon_threadsafe(_resolve, batch, self.on_ending)


def collect(jobs: Jobs, timeout: float) -> tuple[list[DatabaseJob], bool]:
    """All the jobs that are waiting, and whether they are the last."""
    waiting: list[DatabaseJob | None] = []
    with contextlib.suppress(queue.Empty):
        waiting.append(jobs.get(timeout=timeout))
        while not jobs.empty():
            waiting.append(jobs.get())
    batch = [job for job in waiting if job]
    return batch, len(batch) < len(waiting)


def note_ending(connection: Connection, node: str, status: str) -> None:
    """Say that this transaction ends a run which is not at work, and so cannot report that itself."""
    job: DatabaseJob = connection.info[_JOB]
    job.endings = (*job.endings, (node, status))


def _resolve(batch: list[DatabaseJob], on_ending: Callable[[str, str], None]) -> None:
    for job in batch:
        for ending in () if job.error else job.endings:
            on_ending(*ending)
        if job.future is None or job.future.cancelled():
            continue
        if job.error:
            job.future.set_exception(job.error)
        else:
            job.future.set_result(job.result)
