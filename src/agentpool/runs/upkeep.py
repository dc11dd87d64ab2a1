"""What is done by the clock: heartbeats, recovery after a crash, expiry and pruning."""

from __future__ import annotations

import asyncio
import logging
from datetime import datetime, timedelta

from sqlalchemy import Connection

from agentpool.bus import EventBus
from agentpool.errors import Unavailable
from agentpool.messages import now
from agentpool.nodes.host import HostLookup
from agentpool.runs import transitions
from agentpool.runs.dispatcher import Dispatcher
from agentpool.store import Database, Run, interrupts, logs, processes, runs, sessions

logger = logging.getLogger(__name__)

INTERVAL = 1
PRUNE_EVERY = timedelta(minutes=10)
KEEP_EVENTS = timedelta(days=1)
KEEP_CHECKPOINTS = timedelta(days=30)


class RunMaintenance:
    def __init__(self, database: Database, bus: EventBus, dispatcher: Dispatcher, host: HostLookup) -> None:
        self.recovers_all = False
        """Set in a network daemon. Other processes deal only with the sessions that they are using."""
        self._database = database
        self._bus = bus
        self._dispatcher = dispatcher
        self._host = host
        self._last_round = self._trust_from = self._next_prune = now()
        self._retained_at: datetime | None = None

    async def serve(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL)
            try:
                await self.round()
            except Exception as error:  # without this loop, nothing would be recovered or expire again
                if not self._database.is_away:
                    logger.error("Upkeep failed: %s", error, exc_info=not isinstance(error, Unavailable))

    async def round(self) -> None:
        if self._database.is_away or now() - self._last_round > processes.DEAD_AFTER / 2:
            # The database is away, or we stood still as on a laptop that slept. The others may not have been able to
            # beat either, so let them before judging them.
            self._trust_from = now() + processes.DEAD_AFTER / 2
        self._last_round = now()
        if self._dispatcher.draining:
            return
        if now() >= self._trust_from:
            await self._recover()
        if now() >= self._next_prune and await self._database.write(_prune) < logs.RUNS_PER_PRUNE:
            self._next_prune = now() + PRUNE_EVERY
            await self._dispatcher.prune(now() - PRUNE_EVERY)
        if retention := self._host().manifest.storage.retention:
            await self._retain(timedelta(seconds=retention))

    async def _retain(self, period: timedelta) -> None:
        """A batch in each round, so that a backlog does not hold up the writes of runs."""
        if self._retained_at and now() - self._retained_at < min(period, PRUNE_EVERY):
            return
        if deleted := await self._database.write(sessions.prune, now() - period):
            logger.info("Deleted %d session(s) older than storage.retention", deleted)
            self._dispatcher.wake()
        if deleted < sessions.PER_PRUNE:
            self._retained_at = now()

    async def _recover(self) -> None:
        process_id = self._dispatcher.process_id
        orphans, overdue = await self._database.read(_neglected, process_id)
        await self._dispatcher.recover([run for run in orphans if self._concerns_us(run)])
        for run in filter(self._concerns_us, overdue):
            await self._database.write(transitions.expire, run.id, process_id)
            self._dispatcher.wake(run.session_id)

    def _concerns_us(self, run: Run) -> bool:
        used = run.session_id in self._dispatcher.queued_in or run.session_id in self._bus.watched_sessions
        return used or self.recovers_all


def _neglected(connection: Connection, process_id: str) -> tuple[list[Run], list[Run]]:
    """The runs of dead processes, and those that have waited too long for an answer."""
    overdue = [runs.by_id(connection, run_id) for run_id in interrupts.overdue_runs(connection)]
    alone = runs.holders(connection) <= {process_id}
    orphans = [] if alone else runs.orphans(connection, {process_id, *processes.living(connection)})
    return orphans, [run for run in overdue if run]


def _prune(connection: Connection) -> int:
    processes.prune(connection)
    return max(
        logs.prune(connection, now() - KEEP_EVENTS), logs.prune_checkpoints(connection, now() - KEEP_CHECKPOINTS)
    )
