"""The threads that run reads, each on a connection of its own, so that no query delays a commit."""

from __future__ import annotations

import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable

from agentpool.store.jobs import DatabaseJob, JobQueue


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
    """Runs each read on the first reader that is free.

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
