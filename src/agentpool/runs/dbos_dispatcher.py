"""The dispatcher of a replica, which shares runs with other replicas through a DBOS queue.

A run starts on the replica that accepted it. If that replica is full, draining or dead, the run is offered to all
replicas. Only agentpool's own tables determine a run's owner and order, so a lost offer is simply repeated, and a
duplicate offer is taken once.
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
from agentpool.store import locks, processes, runs
from agentpool.store.database import Database, announce
from agentpool.store.postgres import PostgresDatabase
from agentpool.store.postgres.connections import FAILURES, reason_of

if TYPE_CHECKING:
    from agentpool.runs.dbos_queue import RunQueue

logger = logging.getLogger(__name__)

OFFERS = "offers"
"""The change topic that announces new entries in the queue."""
HOLD_OFFER_FOR = 0.5
"""The seconds that a full replica waits for a free slot before it passes an offer on."""
WORKFLOW_END_DELAY = 0.05
"""After this many seconds DBOS has recorded the end of a workflow, and can start another."""


class DbosDispatcher(Dispatcher):
    """Acts as a plain dispatcher until `join_replicas`, so that a CLI or stdio process takes no one else's runs."""

    def __init__(self, database: Database, bus: EventBus, host: HostLookup) -> None:
        super().__init__(database, bus, host)
        assert isinstance(database, PostgresDatabase)
        self._postgres = database
        self._queue: RunQueue | None = None
        self._taking = asyncio.Lock()
        self._closing_queue: asyncio.Task[None] | None = None

    async def join_replicas(self) -> None:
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

    def on_topics_changed(self, topics: Collection[str]) -> None:
        super().on_topics_changed(topics)
        if OFFERS in topics:
            self._poll_queue()

    async def recover(self, orphans: Sequence[Run]) -> None:
        if self._queue is None or not orphans:
            await super().recover(orphans)
            return
        living = await self._database.read(processes.live_ids)
        try:
            offered = await asyncio.to_thread(self._queue.offered_runs, living)
        except FAILURES as error:
            raise Unavailable(f"The database failed: {reason_of(error)}.") from error
        if due := [run.id for run in orphans if run.process_id or run.id not in offered]:
            # A write for each, so that a session which is locked delays no other.
            await asyncio.gather(*(self._database.write(self._offer_orphan, run_id) for run_id in due))
            self.wake()
            self._poll_queue()

    async def prune(self, before: datetime) -> None:
        if self._queue is not None:
            with contextlib.suppress(*FAILURES):
                await asyncio.to_thread(self._queue.prune, before)

    async def drain(self, grace: float) -> None:
        self.draining = True
        if self._queue is not None and self._closing_queue is None:
            self._closing_queue = asyncio.create_task(asyncio.to_thread(self._queue.close))
        await super().drain(grace)
        if self._closing_queue is not None:
            await asyncio.wait([self._closing_queue], timeout=STOP_TIMEOUT)

    @property
    def _is_full(self) -> bool:
        return len(self._tasks) >= self.capacity.max_active

    async def _offer_to_replicas(self, queued: Sequence[Run]) -> None:
        if self._queue is None or not (self.draining or self._is_full):
            return
        # A run that has started may have an external program waiting in this process, so it moves only on a drain.
        unattached = [run for run in queued if run.detached and run.id not in self.resources]
        if movable := [run for run in unattached if self.draining or run.started_at is None]:
            await self._database.write(self._offer_own, movable)

    def _on_finished(self, execution: RunExecution, task: asyncio.Future[None]) -> None:
        was_full = self._is_full
        super()._on_finished(execution, task)
        if was_full:
            self._poll_queue()

    def _poll_queue(self) -> None:
        """A full replica does not poll, so that the others get the offers first."""
        if self._queue is not None and not (self.draining or self._is_full):
            self._queue.wake()

    def _on_offer(self, run_id: str) -> None:
        """Called in a DBOS thread."""
        if not self.draining:
            with contextlib.suppress(Unavailable, TimeoutError):
                asyncio.run_coroutine_threadsafe(self._take(run_id), self._loop).result(STOP_TIMEOUT)

    async def _take(self, run_id: str) -> None:
        give_up_at = self._loop.time() + HOLD_OFFER_FOR
        async with self._taking:
            while self._is_full and (left := give_up_at - self._loop.time()) > 0:
                await asyncio.wait(self._tasks, timeout=left, return_when=asyncio.FIRST_COMPLETED)
            if self.draining or self._is_full:
                await self._database.write(self._offer_orphan, run_id)
            elif run := await self._database.write(_adopt, run_id, self.process_id):
                if not self.draining:  # a drain that began meanwhile would not know of the run
                    await self._claim(run)
                self.wake(run.session_id)
        self._loop.call_later(WORKFLOW_END_DELAY, self._poll_queue)

    def _offer_own(self, connection: Connection, queued: Sequence[Run]) -> None:
        locks.skip_fallback(connection)
        if not (self.draining or processes.live_ids(connection) - {self.process_id}):
            return
        for run in queued:
            current = runs.by_id(connection, run.id)
            due = current if self.draining else runs.next_to_start(connection, run.session_id)
            if due and (due.id, due.status, due.process_id) == (run.id, "queued", self.process_id):
                runs.update(connection, run.id, process_id=None)
                self._offer(connection, run)

    def _offer_orphan(self, connection: Connection, run_id: str) -> None:
        before = runs.by_id(connection, run_id)
        transitions.recover(connection, run_id, None)
        if (run := runs.by_id(connection, run_id)) and run.status == "queued" and run.process_id is None:
            self._offer(connection, run)
        if before and before.process_id:  # the owner may still be alive, and must learn that it lost the run
            announce(connection, before.session_id)

    def _offer(self, connection: Connection, run: Run) -> None:
        assert self._queue is not None
        self._queue.put(connection, run.id)
        announce(connection, OFFERS)


def _adopt(connection: Connection, run_id: str, process_id: str) -> Run | None:
    transitions.recover(connection, run_id, process_id)
    run = runs.by_id(connection, run_id)
    return run if run and run.status == "queued" and run.process_id == process_id else None
