"""The writing end: a log for each run that this process owns, and the batches in which they are stored."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from agentpool.errors import Failure, Unavailable
from agentpool.events import Event, RunFailed
from agentpool.observability.observer import RunObserver
from agentpool.store import Database, Run, logs
from agentpool.store.database import wait_for_database
from agentpool.store.logs import RunChanges
from agentpool.store.news import WAITS
from agentpool.store.records import epoch_start
from agentpool.store.replays import EventRecord

logger = logging.getLogger(__name__)

FLUSH_AFTER = 0.04
TAIL_LENGTH = 1024

NOT_OURS = "This process no longer owns the run."
NOT_STORED = Failure("interrupted", "The run was stopped because it could not be stored.")


class RunLog:
    """The writing end of one run's log, for one epoch. Once closed, it drops whatever it is given."""

    def __init__(self, writer: LogWriter, run: Run, on_lost: Callable[[], object]) -> None:
        self.run = run
        self.position = epoch_start(run.epoch)
        self.floor = self.position if run.epoch > 1 else 0
        """Every event after this position is in the tail."""
        self.closed = False
        self.failure: Failure | None = None
        """Set if the log was given up because the store could not be written."""
        self.writing: asyncio.Future[set[str]] | None = None
        self.watch: RunObserver | None = None
        self._writer = writer
        self._on_lost: Callable[[], object] | None = on_lost
        self._tail: list[EventRecord] = []
        self._changes = RunChanges(run.id, run.session_id, run.epoch)

    @property
    def changes(self) -> RunChanges:
        """What will be stored next, within `FLUSH_AFTER` seconds. Add to it at once; do not keep it."""
        if not self.closed:
            self._writer.schedule(self)
        return self._changes

    def emit(self, event: Event) -> None:
        if not self.closed:
            self._changes.events.append(event)
            self._writer.schedule(self)
            self._show(event)

    async def sync(self) -> None:
        """Return once everything so far is on the disk."""
        await self._settle()
        await asyncio.shield(self._writer.write([self], sync=True))
        self._check()

    async def close(self, last: Callable[[RunChanges], Event | None]) -> None:
        """Commit the rest. `last` adds to it and may name a last event, which followers get only afterwards.

        Raises:
            Unavailable: Nothing was stored, since the run is someone else's by now or the database failed.
        """
        await self._settle()
        if event := last(self._changes):
            self._changes.events.append(event)
        self.closed = True
        if self.run.id in await asyncio.shield(self._writer.write([self], held_back=bool(event))):
            raise Unavailable(NOT_OURS)
        if event and self._writer.is_live(self):
            self._show(event)
        self._writer.retire(self)
        self._on_lost = None  # it leads back here, and a cycle would keep the whole run until the collector comes

    def since(self, position: int) -> list[EventRecord]:
        unread = self.position - position
        return self._tail[-unread:] if unread > 0 else []

    def take(self, held_back: bool) -> RunChanges:
        taken, self._changes = self._changes, RunChanges(self.run.id, self.run.session_id, self.run.epoch)
        taken.position = self.position + held_back
        if "status" in taken.run:
            taken.run["position"] = taken.position
        return taken

    def stored_through(self, position: int) -> None:
        if (excess := len(self._tail) - max(TAIL_LENGTH, self.position - position)) > 0:
            self.floor = self._tail[excess - 1].position
            del self._tail[:excess]

    def lose(self, failure: Failure | None) -> None:
        """Stop the run here: someone else has taken it or, given a `failure`, it cannot be stored."""
        if failure:
            self._show(RunFailed(self.run.session_id, self.run.id, failure))
        self.closed, self.failure = True, failure
        self._writer.retire(self)
        if self._on_lost:
            self._on_lost()

    def _show(self, event: Event) -> None:
        self.position += 1
        self._tail.append(EventRecord(self.run.id, self.position, event))
        self._writer.wake(self.run.session_id)

    async def _settle(self) -> None:
        # One write at a time, so that a write never lands on top of one that failed.
        while self.writing is not None:
            await asyncio.wait([self.writing])
        self._check()

    def _check(self) -> None:
        if self.closed:
            raise Unavailable(NOT_OURS)


class LogWriter:
    """Stores what all open logs have gathered, in one transaction."""

    def __init__(self, database: Database, wake: Callable[[str], None]) -> None:
        self.live: dict[str, RunLog] = {}
        """The open logs, by their runs' ids."""
        self.wake = wake
        self._database = database
        self._dirty: set[RunLog] = set()
        self._timer: asyncio.TimerHandle | None = None

    def open(self, run: Run, on_lost: Callable[[], object]) -> RunLog:
        log = self.live[run.id] = RunLog(self, run, on_lost)
        return log

    async def settle(self, run_id: str) -> None:
        if log := self.live.get(run_id):
            while log.writing is not None:
                await asyncio.wait([log.writing])
            if log in self._dirty:
                await asyncio.wait([self.write([log])])

    def is_live(self, log: RunLog) -> bool:
        return self.live.get(log.run.id) is log

    def retire(self, log: RunLog) -> None:
        if self.is_live(log):
            del self.live[log.run.id]
        self._dirty.discard(log)
        self.wake(log.run.session_id)

    def schedule(self, log: RunLog) -> None:
        self._dirty.add(log)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(FLUSH_AFTER, self._flush)

    def write(self, batch: list[RunLog], *, sync: bool = False, held_back: bool = False) -> asyncio.Future[set[str]]:
        self._dirty.difference_update(batch)
        return self._store(batch, [log.take(held_back) for log in batch], sync=sync)

    def _store(self, batch: list[RunLog], changes: list[RunChanges], *, sync: bool = False) -> asyncio.Future[set[str]]:
        with wait_for_database():
            future = (self._database.sync if sync else self._database.append)(logs.apply, changes)
        for log in batch:
            log.writing = future
        future.add_done_callback(partial(self._written, batch, changes))
        return future

    def _flush(self) -> None:
        self._timer = None
        if ready := [log for log in self._dirty if log.writing is None]:
            self.write(ready)
        for log in self._dirty:
            self.schedule(log)

    def _written(self, batch: list[RunLog], written: list[RunChanges], future: asyncio.Future[set[str]]) -> None:
        error = future.exception()
        if error and len(batch) > 1 and not isinstance(error, Unavailable):  # it may be the fault of only one
            for log, changes in zip(batch, written, strict=True):
                self._store([log], [changes])
            return
        if error:
            logger.error("Could not store %d run(s): %s", len(batch), error)
        # A process that is leaving cannot store the failure later, and another will go on with a detached run.
        leaving = isinstance(error, Unavailable) and not self._database.waits
        for log, changes in zip(batch, written, strict=True):
            log.writing = None
            if error:
                log.lose(None if leaving and log.run.detached else NOT_STORED)
            elif log.run.id in future.result():
                log.lose(None)
            else:
                log.stored_through(changes.position)
                if changes.interrupts:
                    self.wake(WAITS)
