"""A replica's dispatcher. A run starts where it was accepted; one that cannot is offered to all replicas through DBOS.

That is a run whose replica is full, drains or has died. Only our tables say who owns a run and whose turn it is, so an
offer that is lost is simply made again, and one that is made twice is taken once.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from sqlalchemy import Connection

from agentpool.bus import EventBus
from agentpool.errors import Unavailable
from agentpool.nodes.node import HostLookup
from agentpool.records import Run
from agentpool.runs import transitions
from agentpool.runs.dispatcher import STOP_TIMEOUT, Dispatcher
from agentpool.runs.execution import RunExecution
from agentpool.store import change_topics, processes, runs
from agentpool.store.database import Database
from agentpool.store.postgres.connections import FAILURES, reason_of
from agentpool.store.postgres.database import PostgresDatabase

if TYPE_CHECKING:
    from agentpool.runs.dbos_queue import RunQueue

logger = logging.getLogger(__name__)

OFFERS = "offers"
"""The topic of news that the queue has grown."""
HOLD_FOR = 0.5
"""How long a full replica keeps an offer, in the hope of room."""
SETTLE = 0.05
"""By then DBOS has noted the end of a workflow, and would start another."""


class DbosDispatcher(Dispatcher):
    """Until it enlists it is a plain dispatcher, so a command or an editor's process takes no one else's runs."""

    def __init__(self, database: Database, bus: EventBus, host: HostLookup) -> None:
        super().__init__(database, bus, host)
        assert isinstance(database, PostgresDatabase)
        self._postgres = database
        self._queue: RunQueue | None = None
        self._taking = asyncio.Lock()
        self._leaving: asyncio.Task[None] | None = None

    async def enlist(self) -> None:
        from agentpool.runs import dbos_queue  # slow to import

        if dbos_queue.is_in_use():  # by another pool in this process; a plain dispatcher recovers runs too
            return
        self._loop = asyncio.get_running_loop()
        queue = dbos_queue.RunQueue(self._postgres.url, self.process_id, self._on_offer)
        try:
            await asyncio.to_thread(queue.listen)
        except BaseException as error:
            await asyncio.to_thread(queue.close)
            if isinstance(error, Exception):
                raise Unavailable(f"Cannot set up DBOS in the database: {reason_of(error)}") from error
            raise
        self._queue = queue

    def hear(self, topics: Collection[str]) -> None:
        super().hear(topics)
        if OFFERS in topics:
            self._ask_for_more()

    async def recover(self, orphans: Sequence[Run]) -> None:
        if self._queue is None or not orphans:
            await super().recover(orphans)
            return
        living = await self._database.read(processes.living)
        try:
            offered = await asyncio.to_thread(self._queue.under_way, living)
        except FAILURES as error:
            raise Unavailable(f"The database failed: {reason_of(error)}.") from error
        if due := [run.id for run in orphans if run.process_id or run.id not in offered]:
            await self._database.write(self._offer_orphans, due)
            self.wake()
            self._ask_for_more()

    async def prune(self, before: datetime) -> None:
        if self._queue is not None:
            with contextlib.suppress(*FAILURES):
                await asyncio.to_thread(self._queue.prune, before)

    async def drain(self, grace: float) -> None:
        self.draining = True
        if self._queue is not None and self._leaving is None:
            self._leaving = asyncio.create_task(asyncio.to_thread(self._queue.close))
        await super().drain(grace)
        if self._leaving is not None:
            await asyncio.wait([self._leaving], timeout=STOP_TIMEOUT)

    @property
    def _is_full(self) -> bool:
        return len(self._tasks) >= self.room.limits.concurrent_runs

    async def _pass_on(self, queued: Sequence[Run]) -> None:
        if self._queue is None or not (self.draining or self._is_full):
            return
        # One that has begun may have a program waiting for it here, so it moves only if it must.
        free = [run for run in queued if run.detached and run.id not in self.attachments]
        if movable := [run for run in free if self.draining or run.started_at is None]:
            await self._database.write(self._offer_own, movable)

    def _finished(self, execution: RunExecution, task: asyncio.Task[None]) -> None:
        was_full = self._is_full
        super()._finished(execution, task)
        if was_full:
            self._ask_for_more()

    def _ask_for_more(self) -> None:
        """A full replica leaves the first pick to the others."""
        if self._queue is not None and not (self.draining or self._is_full):
            self._queue.wake()

    def _on_offer(self, run_id: str) -> None:
        """In a thread of DBOS."""
        if not self.draining:
            with contextlib.suppress(Unavailable, TimeoutError):
                asyncio.run_coroutine_threadsafe(self._take(run_id), self._loop).result(STOP_TIMEOUT)

    async def _take(self, run_id: str) -> None:
        give_up_at = self._loop.time() + HOLD_FOR
        async with self._taking:
            while self._is_full and (left := give_up_at - self._loop.time()) > 0:
                await asyncio.wait(self._tasks, timeout=left, return_when=asyncio.FIRST_COMPLETED)
            if self.draining or self._is_full:
                await self._database.write(self._offer_orphans, [run_id])
            elif run := await self._database.write(_adopt, run_id, self.process_id):
                if not self.draining:  # a drain that began meanwhile would not know of the run
                    await self._claim(run)
                self.wake(run.session_id)
        self._loop.call_later(SETTLE, self._ask_for_more)

    def _offer_own(self, connection: Connection, queued: Sequence[Run]) -> None:
        if not (self.draining or processes.living(connection) - {self.process_id}):
            return
        for run in queued:
            line = runs.line_of(connection, run.session_id)
            for due in line if self.draining else line[:1]:
                if (due.id, due.status, due.process_id) == (run.id, "queued", self.process_id):
                    runs.update(connection, run.id, process_id=None)
                    self._offer(connection, run)

    def _offer_orphans(self, connection: Connection, run_ids: Sequence[str]) -> None:
        for run_id in run_ids:
            before = runs.by_id(connection, run_id)
            transitions.recover(connection, run_id, None)
            if (run := runs.by_id(connection, run_id)) and run.status == "queued" and run.process_id is None:
                self._offer(connection, run)
            if before and before.process_id:  # it may only have seemed dead, and has to hear that it lost the run
                change_topics.announce(connection, before.session_id)

    def _offer(self, connection: Connection, run: Run) -> None:
        assert self._queue is not None
        self._queue.put(connection, run.id)
        change_topics.announce(connection, OFFERS)


def _adopt(connection: Connection, run_id: str, process_id: str) -> Run | None:
    transitions.recover(connection, run_id, process_id)
    run = runs.by_id(connection, run_id)
    return run if run and run.status == "queued" and run.process_id == process_id else None
