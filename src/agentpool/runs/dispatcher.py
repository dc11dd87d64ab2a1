"""The background work of a process: starting and stopping its runs, and their periodic maintenance."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections import Counter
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
from agentpool.runs.execution import SHUT_DOWN, ConnectionResources, RunExecution
from agentpool.runs.limits import RunCapacity, StartPacer
from agentpool.runs.segments import EVENT_RETENTION
from agentpool.runs.transitions import RunClaim
from agentpool.store import audit, balances, interrupts, logs, processes, runs, sessions
from agentpool.store.database import Database
from agentpool.store.journal import replaced_breakpoints

logger = logging.getLogger(__name__)

STOP_TIMEOUT = 5
"""The seconds that runs get to clean up after they are stopped."""

DRAIN_POLL = 0.1
CAPPED_SCAN_DELAY = 0.1
"""With `concurrent_runs_per_user`, any replica's write may free a slot. The queue is read this many seconds later."""
MAINTENANCE_INTERVAL = 1
PRUNE_INTERVAL = timedelta(minutes=10)
CHECKPOINT_RETENTION = timedelta(days=30)

_SLOT_FREED = "slot freed"
"""The topic for the end of one of this process's own runs."""

UNREADABLE = Failure("internal", "The run or its session could not be read. The server's log has the details.")


class Dispatcher:
    """Executes the runs that this process accepts or recovers. `DbosDispatcher` also shares them among replicas."""

    def __init__(self, database: Database, bus: EventBus, host: HostLookup) -> None:
        self.process_id = new_id("proc")
        self.draining = False
        self.resources: dict[str, ConnectionResources] = {}
        """By run id."""
        self.queued_sessions: set[str] = set()
        """The sessions in which this process has a queued run."""
        self.submitting = 0
        """How many submitted runs are being written to the store."""
        self._claiming = 0
        self._database = database
        self._bus = bus
        self._host = host
        self._executions: dict[str, RunExecution] = {}
        self._tasks: set[asyncio.Future[None]] = set()
        self._pending_failures: dict[str, tuple[Run, Failure]] = {}
        self._pending_releases: dict[str, Run] = {}
        self._changed = asyncio.Event()
        self._pacer = StartPacer()
        self._changed_during_scans: list[set[str]] = []
        """For each read of the queue that is under way, the topics that have changed since it began."""
        self._active_in_session = Counter[str]()
        self._next_capped_scan: asyncio.TimerHandle | None = None
        self._stopped = False

    @property
    def capacity(self) -> RunCapacity:
        claims_in_flight = 2  # at most one by `serve`, and one by `drain`
        load = len(self._tasks) + self.submitting + claims_in_flight
        return RunCapacity(self._host().manifest.limits, self.process_id, load)

    @property
    def _is_starting_runs(self) -> bool:
        """Whether a write is under way that may give this process another run."""
        return bool(self.submitting or self._claiming)

    def start(self, claimed: RunClaim) -> None:
        run = claimed.run
        resources = self.resources.get(run.id) or ConnectionResources()
        execution = self._executions[run.id] = RunExecution(self._host(run), self._bus, claimed, resources, self._pacer)
        self._tasks.add(execution.done)
        self._active_in_session[run.session_id] += 1
        execution.done.add_done_callback(partial(self._on_finished, execution))

    def wake(self, session_id: str | None = None) -> None:
        """Report a change in the store to this dispatcher, and to the followers of one session or of all."""
        self._bus.wake(session_id)
        self._changed.set()

    def on_topics_changed(self, topics: Collection[str]) -> None:
        """Another process changed these sessions, or other topics of `agentpool.store.database`."""
        for topic in topics:
            self._bus.wake(topic)
        for changed in self._changed_during_scans:
            changed.update(topics)
        if any(topic in self._active_in_session for topic in topics):
            self._changed.set()
        self._wake_queue_for(topics)

    def _wake_queue_for(self, topics: Collection[str]) -> None:
        """Read the queue again if these changes may let one of its runs start."""
        if not (topics and self.queued_sessions):
            return
        if _SLOT_FREED in topics or not self.queued_sessions.isdisjoint(topics):
            self._changed.set()
        elif self._host().manifest.limits.concurrent_runs_per_user is not None and not self._next_capped_scan:
            self._next_capped_scan = asyncio.get_running_loop().call_later(CAPPED_SCAN_DELAY, self._scan_capped)

    def _scan_capped(self) -> None:
        self._next_capped_scan = None
        self._changed.set()

    def stop_if_cancelled(self, run: Run) -> None:
        """Stop a run of this process at once, so that it takes no further step while the store is read again."""
        execution = self._executions.get(run.id)
        if execution and run.cancel_requested and (run.status, run.epoch) == ("running", execution.run.epoch):
            execution.stop("cancel")

    def release_later(self, run: Run) -> None:
        """Release a run while the store is unreachable: a bound run stops now, and the store is updated later."""
        self._pending_releases[run.id] = run
        if (execution := self._executions.get(run.id)) and not execution.run.detached:
            execution.stop("cancel")
        self._changed.set()

    async def join_replicas(self) -> None:
        """Prepare to take over the runs of other processes."""

    async def recover(self, orphans: Sequence[Run]) -> None:
        """Resume or end the runs of dead processes."""
        for run in orphans:
            await self._database.write(transitions.recover, run.id, self.process_id)
            self.wake(run.session_id)

    async def prune(self, before: datetime) -> None:
        """Delete the dispatcher's own records from before this time."""

    async def serve(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            try:
                await self._reconcile()
            except Exception as error:  # if this loop ended, no run would be started or cancelled again
                if not self._database.is_unreachable:
                    logger.error("Cannot look for runs: %s", error, exc_info=not isinstance(error, Unavailable))
                await asyncio.sleep(1)
                self._changed.set()

    async def drain(self, grace: float) -> None:
        """Give the runs `grace` seconds to finish. Then requeue the detached runs, and fail the others."""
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
        self._database.waits_for_server = False
        await self._stop_executions()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(STOP_TIMEOUT):
                while self._is_starting_runs:  # noqa: ASYNC110
                    await asyncio.sleep(DRAIN_POLL)
        with contextlib.suppress(Unavailable):
            for run in await self._database.read(runs.queued_in_process, self.process_id):
                if not run.detached:
                    await self._database.write(transitions.fail, run, SHUT_DOWN)
        await self._stop_executions()  # those whose claims were still being written
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=STOP_TIMEOUT)
        self._bus.close()

    async def _stop_executions(self) -> None:
        """Stop them all at once. Writes no longer wait for the database, so a run that went on could fail on one."""

        async def stop(execution: RunExecution) -> None:
            if execution.run.detached:
                with contextlib.suppress(Unavailable):
                    await execution.requeue()
            execution.stop("shutdown")

        await asyncio.gather(*map(stop, self._executions.values()))

    async def _has_work(self) -> bool:
        """Whether a run is active here, or a bound run is queued here behind a run that is active elsewhere."""
        with contextlib.suppress(Unavailable):
            await self._reconcile()
            if self.queued_sessions and await self._database.read(_has_startable_bound_run, self.process_id):
                return True
        return bool(self._tasks) or self._is_starting_runs

    async def _offer_to_replicas(self, queued: Sequence[Run]) -> None:
        """Offer other processes the queued runs that did not start here."""

    async def _store_pending(self) -> None:
        """Write the failures and releases that could not be stored when they happened."""
        for run, failure in list(self._pending_failures.values()):
            await self._database.write(transitions.fail, run, failure)
            self._pending_failures.pop(run.id, None)
            self._bus.wake(run.session_id)
        for run in list(self._pending_releases.values()):
            await self._database.write(transitions.cancel, run.id, only_bound=True)
            self._pending_releases.pop(run.id, None)
            self._bus.wake(run.session_id)

    async def _reconcile(self) -> None:
        """Compare this process's runs with the store: stop those that are lost or cancelled, and start queued ones."""
        await self._store_pending()
        executions, with_resources = dict(self._executions), set(self.resources)
        known, changed = executions.keys() | with_resources, set[str]()
        self._changed_during_scans.append(changed)
        try:
            states, breakpoints, queued, ready = await self._database.read(_scan, self.capacity, known, self.draining)
        finally:
            self._changed_during_scans = [other for other in self._changed_during_scans if other is not changed]
        for run_id in with_resources - states.keys():
            self.resources.pop(run_id, None)
        for run_id, execution in executions.items():
            epoch, cancel_requested = states.get(run_id, (None, False))
            if epoch != execution.run.epoch and not execution.log.closed:
                execution.log.lose(None)
            elif cancel_requested:
                execution.stop("cancel")
            elif run_id in breakpoints:
                execution.set_breakpoints(breakpoints[run_id])
        self.queued_sessions = {run.session_id for run in queued}
        self._wake_queue_for(changed)
        for run in ready:
            if not self._stopped and not (self.draining and run.detached):
                await self._claim(run)
        await self._offer_to_replicas([run for run in queued if run.id not in self._executions])

    async def _claim(self, run: Run) -> None:
        claiming = self._database.write(transitions.claim, run.session_id, self.capacity)
        self._claiming += 1
        claiming.add_done_callback(self._on_claimed)
        try:
            await asyncio.shield(claiming)
        except Unavailable:
            raise
        except Exception:  # a retry would only delay the runs behind it
            logger.exception("Cannot start run %s", run.id)
            await self._database.write(transitions.fail, run, UNREADABLE)
            self.wake(run.session_id)

    def _on_claimed(self, claiming: asyncio.Future[RunClaim | None]) -> None:
        self._claiming -= 1
        if not claiming.exception() and (claimed := claiming.result()):
            self.start(claimed)

    def _on_finished(self, execution: RunExecution, task: asyncio.Future[None]) -> None:
        run = execution.run
        self._tasks.remove(task)
        self._active_in_session[run.session_id] -= 1
        if not self._active_in_session[run.session_id]:
            del self._active_in_session[run.session_id]
        for changed in self._changed_during_scans:
            changed.add(_SLOT_FREED)
        if self._executions.get(run.id) is execution:
            del self._executions[run.id]
        if execution.log.failure:
            self._pending_failures[run.id] = run, execution.log.failure
        if execution.ended:
            self.resources.pop(run.id, None)
        if not execution.ended or run.session_id in self.queued_sessions:
            self.wake(run.session_id)
        elif self.queued_sessions:  # another session's run may be waiting for a free slot
            self._changed.set()


def _has_startable_bound_run(connection: Connection, process_id: str) -> bool:
    bound = (run for run in runs.queued_in_process(connection, process_id) if not run.detached)
    return any(_is_moving(connection, run.session_id) for run in bound)


def _is_moving(connection: Connection, session_id: str) -> bool:
    """Whether a session's queue advances without an answer."""
    is_running = any(run.status == "running" for run in runs.unfinished_in_session(connection, session_id))
    return is_running or runs.next_to_start(connection, session_id) is not None


def _scan(
    connection: Connection, capacity: RunCapacity, run_ids: Collection[str], draining: bool
) -> tuple[dict[str, tuple[int, bool]], dict[str, tuple[str, ...]], list[Run], list[Run]]:
    """The states and new breakpoints of the given runs, this process's queued runs, and those that can start."""
    queued = runs.queued_in_process(connection, capacity.process_id)
    wanted = [run for run in queued if not (draining and run.detached)]
    return (
        runs.epochs_and_cancellations(connection, run_ids),
        replaced_breakpoints(connection, run_ids) if run_ids else {},
        queued,
        capacity.startable(connection, wanted) if wanted else [],
    )


class RunMaintenance:
    """Periodic work: recovers the runs of dead processes, expires interrupts, and deletes old data."""

    def __init__(self, database: Database, bus: EventBus, dispatcher: Dispatcher, host: HostLookup) -> None:
        self.recovers_all = False
        """Set in a network daemon. Other processes recover and expire runs only in the sessions that they use."""
        self._database = database
        self._bus = bus
        self._dispatcher = dispatcher
        self._host = host
        self._last_started = self._recover_after = self._next_prune = self._next_audit_prune = now()
        self._retention_applied_at: datetime | None = None

    async def serve(self) -> None:
        while True:
            await asyncio.sleep(MAINTENANCE_INTERVAL)
            await self.run_once()

    async def run_once(self) -> None:
        """A failure is only logged. It must neither end the loop, nor keep a daemon from starting."""
        try:
            await self._maintain()
        except Exception as error:
            if not self._database.is_unreachable:
                logger.error("Maintenance failed: %s", error, exc_info=not isinstance(error, Unavailable))

    async def _maintain(self) -> None:
        if self._database.is_unreachable or now() - self._last_started > processes.DEAD_AFTER / 2:
            # The database is unreachable, or this process was suspended, as on a laptop that slept. Other processes
            # may have missed their heartbeats for the same reason, so they get time to send one.
            self._recover_after = now() + processes.DEAD_AFTER / 2
        self._last_started = now()
        if self._dispatcher.draining:
            return
        if now() >= self._recover_after:
            await self._recover()
        if now() >= self._next_prune:
            await self._prune()
        if retention := self._host().manifest.storage.retention:
            await self._apply_retention(timedelta(seconds=retention))
        if (retention := self._host().manifest.storage.audit_retention) and now() >= self._next_audit_prune:
            period = timedelta(seconds=retention)
            if await self._database.write(audit.prune, now() - period) < audit.ENTRIES_PER_PRUNE:
                self._next_audit_prune = now() + min(period, PRUNE_INTERVAL)

    async def _prune(self) -> None:
        """Delete one batch of old logs. If a batch is full, the next round deletes another."""
        without_events = await logs.prune(self._database, now() - EVENT_RETENTION)
        without_journal = await logs.prune_checkpoints(self._database, now() - CHECKPOINT_RETENTION)
        if max(without_events, without_journal) < logs.RUNS_PER_PRUNE:
            await self._database.write(processes.prune)
            self._next_prune = now() + PRUNE_INTERVAL
            await self._dispatcher.prune(now() - PRUNE_INTERVAL)

    async def _apply_retention(self, period: timedelta) -> None:
        """Delete one batch of old sessions at a time, so that a backlog does not delay the writes of runs."""
        if self._retention_applied_at and now() - self._retention_applied_at < min(period, PRUNE_INTERVAL):
            return
        if deleted := await sessions.prune(self._database, now() - period):
            logger.info("Deleted %d session(s) older than storage.retention", deleted)
            self._dispatcher.wake()
        if deleted < sessions.SESSIONS_PER_PRUNE:
            self._retention_applied_at = now()

    async def _recover(self) -> None:
        process_id = self._dispatcher.process_id
        orphans, overdue, has_lapsed = await self._database.read(_left_behind, process_id)
        if has_lapsed:
            await self._database.write(balances.release_dead, process_id)
        await self._dispatcher.recover([run for run in orphans if self._is_ours(run)])
        for run in filter(self._is_ours, overdue):
            await self._database.write(transitions.expire, run.id, process_id)
            self._dispatcher.wake(run.session_id)

    def _is_ours(self, run: Run) -> bool:
        used = run.session_id in self._dispatcher.queued_sessions or run.session_id in self._bus.watched_sessions
        return used or self.recovers_all


def _left_behind(connection: Connection, process_id: str) -> tuple[list[Run], list[Run], bool]:
    """The runs of dead processes, the runs whose interrupts are overdue, and whether any reservation has lapsed."""
    overdue = [runs.by_id(connection, run_id) for run_id in interrupts.overdue_runs(connection)]
    alone = runs.owning_processes(connection) <= {process_id}
    orphans = [] if alone else runs.orphans(connection, {process_id, *processes.live_ids(connection)})
    return orphans, [run for run in overdue if run], bool(balances.dead_holders(connection, process_id))
