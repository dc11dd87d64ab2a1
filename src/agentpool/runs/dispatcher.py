"""Decides what this process works on: a task for each run that it has claimed.

What is done by the clock: heartbeats, recovery after a crash, expiry and pruning.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from functools import partial

from sqlalchemy import Connection

from agentpool.bus import EventBus
from agentpool.errors import Failure, Unavailable
from agentpool.ids import new_id
from agentpool.messages import now
from agentpool.nodes.node import HostLookup
from agentpool.records import Run
from agentpool.runs import transitions
from agentpool.runs.claims import RunCapacity, RunClaim, claim
from agentpool.runs.execution import SHUT_DOWN, ConnectionResources, RunExecution
from agentpool.runs.segments import EVENT_RETENTION
from agentpool.store import interrupts, logs, processes, runs, sessions
from agentpool.store.database import Database

logger = logging.getLogger(__name__)

STOP_TIMEOUT = 5
"""How long runs get to clean up once they are told to stop."""

DRAIN_POLL = 0.1

UNREADABLE = Failure("internal", "The run or its session could not be read. The server's log has the details.")


class Dispatcher:
    """Keeps the runs that it accepts or recovers. `DbosDispatcher` shares them out among replicas."""

    def __init__(self, database: Database, bus: EventBus, host: HostLookup) -> None:
        self.process_id = new_id("proc")
        self.draining = False
        self.attachments: dict[str, ConnectionResources] = {}
        self.queued_in: set[str] = set()
        """The sessions in which a run of this process waits for its turn."""
        self.submitting = 0
        """How many runs are on their way into the store."""
        self._database = database
        self._bus = bus
        self._host = host
        self._executions: dict[str, RunExecution] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._unstored: dict[str, tuple[Run, Failure]] = {}
        self._released: dict[str, Run] = {}
        self._news = asyncio.Event()
        self._surveying = False
        self._stopped = False

    @property
    def room(self) -> RunCapacity:
        claiming = 2  # one by `serve`, and one by `drain`
        return RunCapacity(self._host().manifest.limits, self.process_id, len(self._tasks) + self.submitting + claiming)

    def start(self, claimed: RunClaim) -> None:
        run = claimed.run
        execution = RunExecution(
            self._host(run), self._bus, claimed, self.attachments.get(run.id, ConnectionResources())
        )
        self._executions[run.id] = execution
        self._tasks.add(execution.task)
        execution.task.add_done_callback(partial(self._finished, execution))

    def wake(self, session_id: str | None = None) -> None:
        """Something changed in the store: have the followers of a session, or of all, and this dispatcher look."""
        self._bus.wake(session_id)
        self._news.set()

    def hear(self, topics: Collection[str]) -> None:
        """Another process changed only these sessions, or other topics of `agentpool.store.change_topics`."""
        for topic in topics:
            self._bus.wake(topic)
        capped = self.queued_in and self._host().manifest.limits.concurrent_runs_per_user is not None
        ours = self.queued_in.union(execution.run.session_id for execution in self._executions.values())
        if capped or self._surveying or not ours.isdisjoint(topics):
            self._news.set()

    def release_later(self, run: Run) -> None:
        """Its caller has left while the store could not be told. A bound run stops now; the store hears of it later."""
        self._released[run.id] = run
        if (execution := self._executions.get(run.id)) and not execution.run.detached:
            execution.stop("cancel")
        self._news.set()

    async def enlist(self) -> None:
        """Prepare to take the runs of other processes."""

    async def recover(self, orphans: Sequence[Run]) -> None:
        """See to it that the runs of dead processes go on, or end."""
        for run in orphans:
            await self._database.write(transitions.recover, run.id, self.process_id)
            self.wake(run.session_id)

    async def prune(self, before: datetime) -> None:
        """Drop any records of its own from before then."""

    async def serve(self) -> None:
        while True:
            await self._news.wait()
            self._news.clear()
            try:
                await self._look()
            except Exception as error:  # without this loop, nothing would be started or cancelled again
                if not self._database.is_away:
                    logger.error("Cannot look for runs: %s", error, exc_info=not isinstance(error, Unavailable))
                await asyncio.sleep(1)
                self._news.set()

    async def drain(self, grace: float) -> None:
        """Let the runs finish for `grace` seconds. Then hand back those that can resume, and fail the rest."""
        if self._stopped:
            return
        self.draining = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace):
                while await self._has_work():
                    if self._tasks:
                        await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
                    else:
                        await asyncio.sleep(DRAIN_POLL)
        self._stopped = True
        self._database.waits = False
        with contextlib.suppress(Unavailable):
            for run in await self._database.read(runs.queued_with, self.process_id):
                if not run.detached:
                    await self._database.write(transitions.fail, run, SHUT_DOWN)
        for execution in list(self._executions.values()):
            if execution.run.detached:
                with contextlib.suppress(Unavailable):
                    await execution.hand_back()
            execution.stop("shutdown")
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=STOP_TIMEOUT)
        self._bus.close()

    async def _has_work(self) -> bool:
        """Whether a run is at work here, or cannot leave and is in line behind one that is at work elsewhere."""
        with contextlib.suppress(Unavailable):
            await self._look()
            if self.queued_in and await self._database.read(_is_due, self.process_id):
                return True
        return bool(self._tasks)

    async def _pass_on(self, queued: Sequence[Run]) -> None:
        """Let other processes have any of these runs, which did not start here."""

    async def _store_overdue(self) -> None:
        """Tell the store what it could not be told at the time."""
        for run, failure in list(self._unstored.values()):
            await self._database.write(transitions.fail, run, failure)
            self._unstored.pop(run.id, None)
            self._bus.wake(run.session_id)
        for run in list(self._released.values()):
            await self._database.write(transitions.cancel, run.id, only_bound=True)
            self._released.pop(run.id, None)
            self._bus.wake(run.session_id)

    async def _look(self) -> None:
        await self._store_overdue()
        executions, attached = dict(self._executions), set(self.attachments)
        self._surveying = True
        known = executions.keys() | attached
        states, queued, ready = await self._database.read(_survey, self.room, known, self.draining)
        self._surveying = False
        for run_id in attached - states.keys():
            self.attachments.pop(run_id, None)
        for run_id, execution in executions.items():
            epoch, cancel_requested = states.get(run_id, (None, False))
            if epoch != execution.run.epoch and not execution.log.closed:
                execution.log.lose(None)
            elif cancel_requested:
                execution.stop("cancel")
        self.queued_in = {run.session_id for run in queued}
        for run in ready:
            if not self._stopped and not (self.draining and run.detached):
                await self._claim(run)
        await self._pass_on([run for run in queued if run.id not in self._executions])

    async def _claim(self, run: Run) -> None:
        claiming = self._database.write(claim, run.session_id, self.room)
        claiming.add_done_callback(self._claimed)
        try:
            await asyncio.shield(claiming)
        except Unavailable:
            raise
        except Exception:  # trying again would only hold up the runs behind it
            logger.exception("Cannot start run %s", run.id)
            await self._database.write(transitions.fail, run, UNREADABLE)
            self.wake(run.session_id)

    def _claimed(self, claiming: asyncio.Future[RunClaim | None]) -> None:
        if not claiming.exception() and (claimed := claiming.result()):
            self.start(claimed)

    def _finished(self, execution: RunExecution, task: asyncio.Task[None]) -> None:
        run = execution.run
        self._tasks.remove(task)
        if self._executions.get(run.id) is execution:
            del self._executions[run.id]
        if execution.log.failure:
            self._unstored[run.id] = run, execution.log.failure
        if execution.ended:
            self.attachments.pop(run.id, None)
        if not execution.ended or run.session_id in self.queued_in:
            self.wake(run.session_id)
        elif self.queued_in or self._surveying:  # another session's run may be waiting for this one's place
            self._news.set()


def _is_due(connection: Connection, process_id: str) -> bool:
    bound = (run for run in runs.queued_with(connection, process_id) if not run.detached)
    return any(runs.line_of(connection, run.session_id)[0].status != "waiting" for run in bound)


def _survey(
    connection: Connection, room: RunCapacity, run_ids: Collection[str], draining: bool
) -> tuple[dict[str, tuple[int, bool]], list[Run], list[Run]]:
    """The states of the given runs, this process's queued runs, and those of them that can start."""
    queued = runs.queued_with(connection, room.process_id)
    wanted = [run for run in queued if not (draining and run.detached)]
    return runs.states(connection, run_ids), queued, room.startable(connection, wanted) if wanted else []


INTERVAL = 1
PRUNE_EVERY = timedelta(minutes=10)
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
        logs.prune(connection, now() - EVENT_RETENTION), logs.prune_checkpoints(connection, now() - KEEP_CHECKPOINTS)
    )
