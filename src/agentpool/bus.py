"""The event bus: a numbered log for each run, and a wake-up for those who follow it.

A run's owner appends without ever waiting. Followers pull: from a short tail in memory while they keep up, and
from the store when they do not, so a slow one loses nothing and slows no one.

The reading end: following runs and sessions, whichever process writes them.

The writing end: a log for each run that this process owns, and the batches in which they are stored.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Collection, Generator
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any, TypeVar, TypeVarTuple

from sqlalchemy import Connection

from agentpool.errors import Failure, Unavailable
from agentpool.events import Ending, Event, RunFailed
from agentpool.interrupts import Interrupt
from agentpool.messages import now
from agentpool.observability.observer import RunObserver
from agentpool.records import Cursor, EventRecord, Page, Run, epoch_start
from agentpool.requests import Caller
from agentpool.store import interrupts, logs, runs
from agentpool.store.change_topics import ARRIVALS, WAITS
from agentpool.store.database import Database, wait_for_database
from agentpool.store.logs import RunChanges, records_after

logger = logging.getLogger(__name__)

R = TypeVar("R")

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

    def record(self, key: str, value: Any) -> None:
        """Store an entry of the journal with the next batch."""
        self.changes.journal[key] = value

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


Ts = TypeVarTuple("Ts")


class _WakeupSignal:
    """An `asyncio.Event` for one waiter. It rings for every token, at half that one's cost."""

    def __init__(self) -> None:
        self.rung = False
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    def ring(self) -> None:
        self.rung = True
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def wait(self) -> asyncio.Future[None]:
        self._waiter = self._loop.create_future()
        if self.rung:
            self._waiter.set_result(None)
        return self._waiter


class EventBus:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._writer = LogWriter(database, self.wake)
        self._watchers: dict[str, set[_WakeupSignal]] = {}
        self._closed = asyncio.Event()

    @property
    def watched_sessions(self) -> Collection[str]:
        return self._watchers.keys()

    def open(self, run: Run, on_lost: Callable[[], object]) -> RunLog:
        """Begin to write a run that this process has just claimed."""
        log = self._writer.open(run, on_lost)
        self.wake(run.session_id)
        self.wake(ARRIVALS)
        return log

    def wake(self, session_id: str | None = None) -> None:
        """Have the followers of a session, or of all, look for news."""
        for watcher in chain(*self._watchers.values()) if session_id is None else self._watchers.get(session_id, ()):
            watcher.ring()

    def close(self) -> None:
        """Followers get what there is, and then `Unavailable` instead of a wait."""
        self._closed.set()
        self.wake()

    async def until_closed(self) -> None:
        await self._closed.wait()

    async def follow_run(self, session_id: str, after: Cursor) -> AsyncGenerator[list[EventRecord]]:
        """Yield what follows a cursor, in batches of all that is waiting, up to and with the run's ending."""
        run_id, position = after
        log: RunLog | None = None
        with self._watch(session_id) as changed:
            while True:
                changed.rung = False
                if log is None or (position >= log.position and not self._writer.is_live(log)):
                    log = self._writer.live.get(run_id)
                if log is not None and position >= log.floor:
                    batch = log.since(position)
                else:
                    floor = log.floor if log else None
                    if (batch := await self._read(records_after, session_id, run_id, position)) is None:
                        return
                    if not batch and floor is not None:  # the earlier epochs are read; this one is in the tail
                        position = floor
                        continue
                if not batch:
                    await self._wait(changed)
                    continue
                yield batch
                position = batch[-1].position
                if isinstance(batch[-1].event, Ending):
                    return

    async def follow_session(self, session_id: str) -> AsyncGenerator[list[EventRecord]]:
        """Follow a session's unfinished runs from their start, and all later ones, for ever.

        The first batch is empty. Nothing that happens after it is missed.
        """
        with self._watch(session_id) as changed:
            number = await self._database.read(runs.last_passed, session_id)
            yield []
            while True:
                changed.rung = False
                if not (found := await self._read(runs.following, session_id, number)):
                    await self._wait(changed)
                    continue
                number, run_id = found
                async with aclosing(self.follow_run(session_id, Cursor(run_id, 0))) as batches:
                    async for batch in batches:
                        yield batch

    async def arrivals(self, caller: Caller) -> AsyncGenerator[list[Run]]:
        """Yield a caller's unfinished runs, and then for ever the new ones, whichever process takes them."""
        with self._watch(ARRIVALS) as changed:
            number, found = await self._database.read(runs.arrivals, caller, None)
            yield found
            while True:
                await self._wait(changed)
                changed.rung = False
                number, found = await self._read(runs.arrivals, caller, number)
                if found:
                    yield found

    async def waits(self, caller: Caller, limit: int) -> AsyncGenerator[Page[Interrupt]]:
        """Yield the oldest open interrupts that a caller sees: now, and for ever when they change."""
        told, sessions = None, set[str]()
        while True:
            with self._watch(WAITS, *sessions) as changed:
                page = await self._database.read(
                    interrupts.open_for, caller, kind=None, session_id=None, after=None, limit=limit
                )
                if page != told:
                    yield (told := page)
                watched, sessions = sessions, {asked.session_id for asked in page.items}
                if sessions <= watched:  # or else one may have closed unnoticed
                    expiry = min(((asked.expires_at - now()).total_seconds() for asked in page.items), default=None)
                    with suppress(TimeoutError):
                        async with asyncio.timeout(expiry):
                            await self._wait(changed)

    async def settle(self, run_id: str) -> None:
        """Return once the store has all that the run's followers have been told."""
        await self._writer.settle(run_id)

    async def so_far(self, run_id: str) -> list[Event]:
        """The events of a run up to now."""
        await self.settle(run_id)
        found: list[tuple[int, Event]] = []
        while batch := await self._database.read(logs.read, run_id, found[-1][0] if found else 0):
            found += batch
            if len(batch) < logs.BATCHES_PER_READ:  # the rest was written since
                break
        return [event for _, event in found]

    def _read(self, work: Callable[[Connection, *Ts], R], *args: *Ts) -> asyncio.Future[R]:
        """A stream that has begun outlasts an outage of the database."""
        with wait_for_database():
            return self._database.read(work, *args)

    def _wait(self, changed: _WakeupSignal) -> asyncio.Future[None]:
        if not changed.rung and self._closed.is_set():
            raise Unavailable("The server is shutting down. The run is stored; ask for it again in a moment.")
        return changed.wait()

    @contextmanager
    def _watch(self, *topics: str) -> Generator[_WakeupSignal]:
        changed = _WakeupSignal()
        for topic in topics:
            self._watchers.setdefault(topic, set()).add(changed)
        try:
            yield changed
        finally:
            for topic in topics:
                self._watchers[topic].remove(changed)
                if not self._watchers[topic]:
                    del self._watchers[topic]
