"""The event bus: a numbered log for each run, and wake-ups for its followers.

A run's owner appends to its `RunLog` without waiting, and `LogWriter` stores all logs in batches. Followers pull
through `EventBus`: from a short tail in memory while they keep up, and from the store when they do not. So a slow
follower loses nothing and slows no one.
"""

from __future__ import annotations

import asyncio
import logging
import sys
from collections.abc import AsyncGenerator, Callable, Collection, Generator
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any, TypeVar, TypeVarTuple

from sqlalchemy import Connection

from agentpool.errors import Failure, Unavailable
from agentpool.events import Ending, Event, InterruptClosed, ReasoningDelta, RunFailed, RunWaiting, TextDelta
from agentpool.interrupts import Interrupt
from agentpool.messages import now
from agentpool.observability.observer import RunObserver
from agentpool.records import Cursor, EventRecord, Page, Run, epoch_start
from agentpool.requests import Caller
from agentpool.store import interrupts, ledger, logs, runs
from agentpool.store.database import NEW_INTERRUPTS, NEW_RUNS, Database, wait_for_database
from agentpool.store.locks import SessionsLocked
from agentpool.store.logs import RunChanges, records_after

logger = logging.getLogger(__name__)

R = TypeVar("R")
Ts = TypeVarTuple("Ts")

FLUSH_AFTER = 0.04
FLUSH_DELTAS_AFTER = 0.25
"""For a batch of nothing but deltas, unless a follower in another process may be waiting to read them."""
TAIL_LENGTH = 1024
SMALL_BATCH = 8
"""A batch of at most this many deltas takes more room for its row than for its text."""
MERGE_AT_LEAST, MERGE_AT_MOST = 3, 15
"""How many small batches the next batch replaces."""

_DELTAS = (TextDelta, ReasoningDelta)

NOT_OWNED = "This process no longer owns the run."
NOT_STORED = Failure("interrupted", "The run was stopped because it could not be stored.")


class RunLog:
    """The writer of one run's log, for one epoch. Once closed, it drops whatever it is given."""

    def __init__(self, writer: LogWriter, run: Run, on_lost: Callable[[], object]) -> None:
        self.run = run
        self.position = epoch_start(run.epoch)
        self.floor = self.position if run.epoch > 1 else 0
        """Every event after this position is in the tail."""
        self.closed = False
        self.failure: Failure | None = None
        """Set if the log was abandoned because the store could not be written."""
        self.writing: asyncio.Future[set[str]] | None = None
        """The write in progress."""
        self.observer: RunObserver | None = None
        self.max_response_size = sys.maxsize
        self.on_limit: Callable[[Failure], None] | None = None
        """Stops the run."""
        self._writer = writer
        self._on_lost: Callable[[], object] | None = on_lost
        self._tail: list[EventRecord] = []
        self._small_batches: list[list[Event]] = []
        self._changes = RunChanges(run.id, run.session_id, run.epoch)

    @property
    def changes(self) -> RunChanges:
        """The next batch, stored within `FLUSH_AFTER` seconds. Add to it at once, and keep no reference to it."""
        if not self.closed:
            self._writer.schedule(self)
        return self._changes

    def record(self, key: str, value: Any) -> None:
        """Store an entry of the journal with the next batch."""
        self.changes.journal[key] = value

    def emit(self, event: Event) -> None:
        if not self.closed:
            self._changes.events.append(event)
            self._writer.schedule(self, is_delta=isinstance(event, _DELTAS))
            self._publish(event)

    async def sync(self) -> None:
        """Return once everything so far is on the disk. Raises `Unavailable` if the run was lost."""
        await self._wait_for_write()
        await asyncio.shield(self._writer.write([self], sync=True))
        self._check_open()

    async def close(self, last: Callable[[RunChanges], Event | None]) -> None:
        """Commit the final batch. `last` adds to it, and may return an event that is published after the commit.

        Raises:
            Unavailable: Nothing was stored, since another process owns the run or the database failed.
        """
        await self._wait_for_write()
        if event := last(self._changes):
            self._changes.events.append(event)
        self.closed = True
        if self.run.id in await asyncio.shield(self._writer.write([self], has_unpublished=bool(event))):
            raise Unavailable(NOT_OWNED)
        if event and self._writer.is_live(self):
            self._publish(event)
        self._writer.remove(self)
        self._on_lost = self.on_limit = (
            None  # breaks a reference cycle, which would keep the whole run until a collection
        )

    def tail_after(self, position: int) -> list[EventRecord]:
        unread = self.position - position
        return self._tail[-unread:] if unread > 0 else []

    def take_changes(self, has_unpublished: bool) -> RunChanges:
        """Return the batch and start a new one. `has_unpublished` means that its last event is not in the tail."""
        taken, self._changes = self._changes, RunChanges(self.run.id, self.run.session_id, self.run.epoch)
        taken.position = self.position + has_unpublished
        if "status" in taken.run:
            taken.run["position"] = taken.position
        if taken.events:
            self._merge_small_batches(taken)
        return taken

    def trim_tail(self, position: int) -> None:
        """Shorten the tail, keeping every event after `position`, which is the last that is stored."""
        if (excess := len(self._tail) - max(TAIL_LENGTH, self.position - position)) > 0:
            self.floor = self._tail[excess - 1].position
            del self._tail[:excess]

    def lose(self, failure: Failure | None) -> None:
        """Stop the run in this process: another has taken it over or, with a `failure`, it cannot be stored."""
        if failure:
            self._publish(RunFailed(self.run.session_id, self.run.id, failure))
        self.closed, self.failure = True, failure
        self._writer.store_ledger(self.take_changes(False))
        self._writer.remove(self)
        if self._on_lost:
            self._on_lost()

    def _merge_small_batches(self, taken: RunChanges) -> None:
        """A slow stream stores a row for nearly each token. Now and then, one row takes the place of those."""
        stored, events = self._small_batches, taken.events
        is_small = len(events) <= SMALL_BATCH and all(isinstance(event, _DELTAS) for event in events)
        if is_small and len(stored) < MERGE_AT_MOST:
            stored.append(events)
            return
        if len(stored) >= MERGE_AT_LEAST:
            taken.events, taken.replaces_batches = [*chain(*stored), *events], True
        stored.clear()

    def _publish(self, event: Event) -> None:
        self.position += 1
        self._tail.append(EventRecord(self.run.id, self.position, event))
        self._writer.wake(self.run.session_id)

    async def _wait_for_write(self) -> None:
        # One write at a time, so that a write never lands on top of one that failed.
        while self.writing is not None:
            await asyncio.wait([self.writing])
        self._check_open()

    def _check_open(self) -> None:
        if self.closed:
            raise Unavailable(NOT_OWNED)


class LogWriter:
    """Stores the pending changes of all open logs in one transaction."""

    def __init__(self, database: Database, wake: Callable[[str], None]) -> None:
        self.live: dict[str, RunLog] = {}
        """The open logs, by their runs' ids."""
        self.wake = wake
        self._database = database
        self._dirty: set[RunLog] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._is_deferred = False

    def open(self, run: Run, on_lost: Callable[[], object]) -> RunLog:
        log = self.live[run.id] = RunLog(self, run, on_lost)
        return log

    async def flush(self, run_id: str) -> None:
        """Store what a run has emitted so far."""
        if log := self.live.get(run_id):
            while log.writing is not None:
                await asyncio.wait([log.writing])
            if log in self._dirty:
                await asyncio.wait([self.write([log])])

    def is_live(self, log: RunLog) -> bool:
        return self.live.get(log.run.id) is log

    def remove(self, log: RunLog) -> None:
        if self.is_live(log):
            del self.live[log.run.id]
        self._dirty.discard(log)
        self.wake(log.run.session_id)

    def schedule(self, log: RunLog, *, is_delta: bool = False) -> None:
        self._dirty.add(log)
        if self._timer is None or (self._is_deferred and not is_delta):
            if self._timer:
                self._timer.cancel()
            self._is_deferred = is_delta and not self._database.is_shared
            delay = FLUSH_DELTAS_AFTER if self._is_deferred else FLUSH_AFTER
            self._timer = asyncio.get_running_loop().call_later(delay, self._write_dirty)

    def write(
        self, batch: list[RunLog], *, sync: bool = False, has_unpublished: bool = False
    ) -> asyncio.Future[set[str]]:
        self._dirty.difference_update(batch)
        return self._store(batch, [log.take_changes(has_unpublished) for log in batch], sync=sync)

    def store_ledger(self, dropped: RunChanges) -> None:
        """Store the model requests of a batch that is otherwise dropped."""
        if dropped.ledger:
            ledger.write_eventually(self._database, partial(ledger.append, entries=dropped.ledger))

    def _store(self, batch: list[RunLog], changes: list[RunChanges], *, sync: bool = False) -> asyncio.Future[set[str]]:
        with wait_for_database():
            future = (self._database.sync if sync else self._database.write)(logs.apply, changes)
        for log in batch:
            log.writing = future
        future.add_done_callback(partial(self._on_written, batch, changes))
        return future

    def _write_dirty(self) -> None:
        self._timer = None
        if ready := [log for log in self._dirty if log.writing is None]:
            self.write(ready)
        for log in self._dirty:
            self.schedule(log)

    def _on_written(self, batch: list[RunLog], written: list[RunChanges], future: asyncio.Future[set[str]]) -> None:
        error = future.exception()
        if isinstance(error, SessionsLocked):  # those sessions wait for their locks without the others
            groups: dict[str | None, dict[RunLog, RunChanges]] = {}
            for log, changes in zip(batch, written, strict=True):
                is_locked = changes.session_id in error.session_ids
                groups.setdefault(changes.session_id if is_locked else None, {})[log] = changes
            for group in groups.values():
                self._store(list(group), list(group.values()))
            return
        if error and len(batch) > 1 and not isinstance(error, Unavailable):  # one run's data may be the cause
            for log, changes in zip(batch, written, strict=True):
                self._store([log], [changes])
            return
        if error:
            logger.error("Could not store %d run(s): %s", len(batch), error)
        # A process that is shutting down cannot store the failure later, and another will resume a detached run.
        is_stopping = isinstance(error, Unavailable) and not self._database.waits_for_server
        for log, changes in zip(batch, written, strict=True):
            log.writing = None
            if error:
                self.store_ledger(changes)
                log.lose(None if is_stopping and log.run.detached else NOT_STORED)
            elif log.run.id in future.result():
                log.lose(None)
            else:
                log.trim_tail(changes.position)
                if changes.interrupts:
                    self.wake(NEW_INTERRUPTS)


class _WakeupSignal:
    """An `asyncio.Event` for a single waiter, at half the cost. It is set for every token."""

    def __init__(self) -> None:
        self.is_set = False
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    def set(self) -> None:
        self.is_set = True
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def wait(self) -> asyncio.Future[None]:
        self._waiter = self._loop.create_future()
        if self.is_set:
            self._waiter.set_result(None)
        return self._waiter


class EventBus:
    """Opens logs for this process's runs, and follows runs and sessions, whichever process writes them."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._writer = LogWriter(database, self.wake)
        self._signals: dict[str, set[_WakeupSignal]] = {}
        self._closed = asyncio.Event()

    @property
    def watched_sessions(self) -> Collection[str]:
        return self._signals.keys()

    def open(self, run: Run, on_lost: Callable[[], object]) -> RunLog:
        """Open the log of a run that this process has just claimed."""
        log = self._writer.open(run, on_lost)
        self.wake(run.session_id)
        self.wake(NEW_RUNS)
        return log

    def wake(self, session_id: str | None = None) -> None:
        """Wake the followers of a session or another topic, or all followers."""
        for signal in chain(*self._signals.values()) if session_id is None else self._signals.get(session_id, ()):
            signal.set()

    def close(self) -> None:
        """From now on, a follower that has read everything gets `Unavailable` instead of waiting."""
        self._closed.set()
        self.wake()

    async def until_closed(self) -> None:
        await self._closed.wait()

    async def follow_run(self, session_id: str, after: Cursor) -> AsyncGenerator[list[EventRecord]]:
        """Yield the events after a cursor, in batches of all that are available, until the run's last event."""
        run_id, position = after
        log: RunLog | None = None
        with self._subscribe(session_id) as changed:
            while True:
                changed.is_set = False
                if log is None or (position >= log.position and not self._writer.is_live(log)):
                    log = self._writer.live.get(run_id)
                if log is not None and position >= log.floor:
                    batch = log.tail_after(position)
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

        The first batch is empty. Nothing that happens after it is missed. While a run waits, later runs may pass it.
        """
        with self._subscribe(session_id) as changed:
            number = await self._database.read(runs.follow_from, session_id)
            paused: dict[str, Cursor] = {}
            yield []
            while True:
                changed.is_set = False
                if cursor := await self._first_with_news(session_id, paused.values()):
                    del paused[cursor.run_id]
                elif found := await self._read(runs.next_in_session, session_id, number):
                    number, cursor = found[0], Cursor(found[1], 0)
                    if paused:  # it may be queued behind them
                        paused[cursor.run_id] = cursor
                        continue
                else:
                    await self._wait(changed)
                    continue
                async with aclosing(self.follow_run(session_id, cursor)) as batches:
                    async for batch in batches:
                        yield batch
                        if isinstance(batch[-1].event, RunWaiting | InterruptClosed):
                            paused = dict(sorted({**paused, cursor.run_id: batch[-1].cursor}.items()))
                            break

    async def follow_new_runs(self, caller: Caller) -> AsyncGenerator[list[Run]]:
        """Yield a caller's unfinished runs, and then each batch of new runs, whichever process accepts them."""
        with self._subscribe(NEW_RUNS) as changed:
            seen = await self._database.read(runs.last_number)
            yield await self._database.read(runs.numbered_up_to, caller, seen, None)
            while True:
                await self._wait(changed)
                changed.is_set = False
                if (last := await self._read(runs.last_number)) > seen:
                    found, seen = await self._read(runs.numbered_up_to, caller, last, seen), last
                    if found:
                        yield found

    async def follow_open_interrupts(self, caller: Caller, limit: int) -> AsyncGenerator[Page[Interrupt]]:
        """Yield the oldest open interrupts that a caller may see, and again whenever they change."""
        last_page, sessions = None, set[str]()
        while True:
            with self._subscribe(NEW_INTERRUPTS, *sessions) as changed:
                page = await self._database.read(
                    interrupts.list_open, caller, kind=None, session_id=None, after=None, limit=limit
                )
                if page != last_page:
                    yield (last_page := page)
                watched, sessions = sessions, {asked.session_id for asked in page.items}
                if sessions <= watched:  # otherwise an interrupt of an unwatched session may have closed
                    expiry = min(((asked.expires_at - now()).total_seconds() for asked in page.items), default=None)
                    with suppress(TimeoutError):
                        async with asyncio.timeout(expiry):
                            await self._wait(changed)

    async def follow_interrupt_changes(self) -> AsyncGenerator[None]:
        """Yield whenever an interrupt may have opened, or been answered in this process."""
        with self._subscribe(NEW_INTERRUPTS) as changed:
            while True:
                await self._wait(changed)
                changed.is_set = False
                yield

    async def flush(self, run_id: str) -> None:
        """Return once every event that the run's followers have received is stored."""
        await self._writer.flush(run_id)

    async def flush_all(self) -> None:
        """Like `flush`, for every run of this process."""
        await asyncio.gather(*map(self._writer.flush, list(self._writer.live)))

    async def events_so_far(self, run_id: str) -> list[Event]:
        """The events of a run up to now."""
        await self.flush(run_id)
        found: list[tuple[int, Event]] = []
        while batch := await self._database.read(logs.read, run_id, found[-1][0] if found else 0):
            found += batch
            if len(batch) < logs.BATCHES_PER_READ:  # the rest was written since
                break
        return [event for _, event in found]

    async def _first_with_news(self, session_id: str, cursors: Collection[Cursor]) -> Cursor | None:
        """The first of these cursors that has events after it."""
        for cursor in cursors:
            if cursor.run_id in self._writer.live or await self._read(records_after, session_id, *cursor) != []:
                return cursor
        return None

    def _read(self, work: Callable[[Connection, *Ts], R], *args: *Ts) -> asyncio.Future[R]:
        """Read, waiting out an outage of the database, so that a stream which has begun survives it."""
        with wait_for_database():
            return self._database.read(work, *args)

    def _wait(self, changed: _WakeupSignal) -> asyncio.Future[None]:
        if not changed.is_set and self._closed.is_set():
            raise Unavailable("The server is shutting down. The run is stored; ask for it again in a moment.")
        return changed.wait()

    @contextmanager
    def _subscribe(self, *topics: str) -> Generator[_WakeupSignal]:
        changed = _WakeupSignal()
        for topic in topics:
            self._signals.setdefault(topic, set()).add(changed)
        try:
            yield changed
        finally:
            for topic in topics:
                self._signals[topic].remove(changed)
                if not self._signals[topic]:
                    del self._signals[topic]
