"""The reading end: following runs and sessions, whichever process writes them."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Collection, Generator
from contextlib import aclosing, contextmanager, suppress
from itertools import chain
from typing import TypeVar, TypeVarTuple

from sqlalchemy import Connection

from agentpool.bus.writing import LogWriter, RunLog
from agentpool.errors import Unavailable
from agentpool.events import Ending, Event
from agentpool.interrupts import Interrupt
from agentpool.messages import now
from agentpool.requests import Caller
from agentpool.store import Cursor, Database, Page, Run, interrupts, logs, runs
from agentpool.store.database import wait_for_database
from agentpool.store.news import ARRIVALS, WAITS
from agentpool.store.replays import EventRecord, records_after

R = TypeVar("R")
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
