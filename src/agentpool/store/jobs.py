"""The jobs that the event loop hands to the store's threads, and the threads that run reads."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from sqlalchemy import Connection

JobMode = Literal["read", "write", "sync", "exclusive"]

JOB = "agentpool.job"
"""The key of the running job in `Connection.info`."""

MAX_OUTAGE = 600
"""Seconds after which even the jobs that wait for the database fail."""


@dataclass(slots=True, eq=False)
class DatabaseJob:
    """A function to run in a transaction, and its result or error."""

    work: Callable[[Connection], Any]
    mode: JobMode
    future: asyncio.Future[Any] | None = None
    waits_for_server: bool = False
    """Whether the job outlasts an outage. See `wait_for_database`."""
    submitted_at: float = field(default_factory=time.monotonic)
    result: Any = None
    error: Exception | None = None
    ended_runs: Sequence[tuple[str, str]] = ()
    last_lock: tuple[str, ...] | None = None
    """The lock that the job last asked PostgreSQL for."""
    conflicts: int = 0
    """How often the job ran again because of a row that another transaction added or deleted meanwhile."""

    @property
    def age(self) -> float:
        return time.monotonic() - self.submitted_at

    def run(self, connection: Connection) -> None:
        connection.info[JOB], self.ended_runs = self, ()
        self.result = self.work(connection)
        del connection.info[JOB]


JobQueue = queue.SimpleQueue[DatabaseJob | None]
"""None tells the thread to stop."""


def take_jobs(jobs: JobQueue, timeout: float) -> tuple[list[DatabaseJob], bool]:
    """Wait for a job, then take all that are queued. Also return whether the queue has ended."""
    taken: list[DatabaseJob | None] = []
    with contextlib.suppress(queue.Empty):
        taken.append(jobs.get(timeout=timeout))
        while not jobs.empty():
            taken.append(jobs.get())
    batch = [job for job in taken if job]
    return batch, len(batch) < len(taken)


class DatabaseReader(ABC):
    """One thread's connection for reads. It connects at its first job."""

    @abstractmethod
    def run(self, job: DatabaseJob) -> bool:
        """Give the job its result or its error. Return False, with neither, if there is no working connection."""

    @abstractmethod
    def rest(self) -> None:
        """End any open transaction, since no job is waiting."""

    @abstractmethod
    def close(self) -> None: ...


class ReaderPool:
    """Runs each read on the first free reader. Each has a thread and a connection, so no query delays a commit.

    A read that no reader can run goes to `to_writer`, whose thread deals with an outage.
    """

    def __init__(
        self,
        readers: list[DatabaseReader],
        report: Callable[[list[DatabaseJob]], None],
        to_writer: Callable[[DatabaseJob], None],
    ) -> None:
        self.jobs = JobQueue()
        self._report = report
        self._to_writer = to_writer
        self._threads = [
            threading.Thread(target=self._serve, args=(reader,), name="store-reader", daemon=True) for reader in readers
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Finish the queued reads, and close the connections."""
        for _ in self._threads:
            self.jobs.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self, reader: DatabaseReader) -> None:
        while job := self._next_job(reader):
            if reader.run(job):
                self._report([job])
            else:
                self._to_writer(job)
            del job  # its result may be large, and the next job far off
        reader.close()

    def _next_job(self, reader: DatabaseReader) -> DatabaseJob | None:
        try:
            return self.jobs.get_nowait()
        except queue.Empty:
            reader.rest()
            return self.jobs.get()
