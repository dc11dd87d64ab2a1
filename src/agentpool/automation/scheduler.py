"""Runs a task for each enabled time trigger and file trigger.

Every process computes a schedule's ticks. The process that advances the stored timestamp to a tick fires it.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections import deque
from collections.abc import Collection
from datetime import datetime, timedelta
from itertools import takewhile
from typing import NamedTuple
from zoneinfo import ZoneInfo

from sqlalchemy import Connection

from agentpool.automation.file_watcher import MAX_CHAINED_RUNS, FileWatcher, LoopGuard, WatchedFileChange, tool_periods
from agentpool.automation.firings import (
    QUEUE_FULL,
    Admission,
    Fired,
    FiringService,
    TriggerEvent,
    admit,
    is_paused,
    record_skip,
)
from agentpool.automation.polling import poll_forever
from agentpool.automation.targets import TargetKey, TriggerTarget, all_targets
from agentpool.decoding import well_formed
from agentpool.ids import stable_id
from agentpool.manifest.triggers import FileTriggerConfig, TimeTriggerConfig, effective_name
from agentpool.messages import now
from agentpool.nodes.node import HostLookup
from agentpool.store import shared_timestamps
from agentpool.store.database import Database
from agentpool.store.shared_timestamps import TimestampKey

logger = logging.getLogger(__name__)

MISSED_AFTER = timedelta(minutes=1)
"""A tick that no process has fired within this time counts as missed."""
MISSED = "It was due while no daemon was running."
LOOPING = (
    f"Its files changed during the tool calls of {MAX_CHAINED_RUNS} runs in a row, so these changes wait for the "
    "next one from outside. Put what the agent writes outside `paths`, or into `ignore_paths`."
)

REGISTRY_INTERVAL = 1
"""Seconds between checks for added and removed triggers."""
CLOCK_INTERVAL = 10
"""The longest sleep before a tick, in seconds. The clock may be set meanwhile, or a laptop may be suspended."""
SWEEP_INTERVAL = 60
"""Seconds between sweeps for timestamps of disabled triggers, which a replica with an older manifest may write."""
SCAN_INTERVAL = 0.5
MAX_SCAN_LOAD = 0.05
"""The largest share of a core that the scans of one file trigger take."""

_SEARCH_SPANS = (timedelta(minutes=1), timedelta(hours=1), timedelta(days=1), timedelta(days=32))


class _TriggerJob(NamedTuple):
    target: TargetKey
    trigger: TimeTriggerConfig | FileTriggerConfig


class TriggerScheduler:
    """Starts and stops the triggers' tasks as the manifest and the stored agents change."""

    def __init__(self, database: Database, hosts: HostLookup, firings: FiringService) -> None:
        self._database = database
        self._hosts = hosts
        self._firings = firings
        self._tasks: dict[_TriggerJob, asyncio.Task[None]] = {}
        self._is_starting = True
        self._next_sweep = 0.0

    async def serve(self) -> None:
        try:
            await poll_forever("read the triggers", self._update_tasks)
        finally:
            for task in self._tasks.values():
                task.cancel()
            await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def _update_tasks(self) -> float:
        wanted = {
            _TriggerJob(key, trigger)
            for key, target in all_targets(self._hosts()).items()
            for trigger in target.node.agentpool_automation.triggers
            if trigger.enabled and trigger.type != "webhook"
        }
        if self._tasks.keys() - wanted or time.monotonic() >= self._next_sweep:
            await self._database.write(_remove_other_progress, wanted)
            self._next_sweep = time.monotonic() + SWEEP_INTERVAL
        # A trigger that appears after start-up was off on purpose until now, so it has missed nothing.
        since = None if self._is_starting else now() - timedelta(seconds=2 * REGISTRY_INTERVAL)
        for job in wanted - self._tasks.keys():
            trigger = job.trigger
            work = self._run_schedule(job, trigger, since) if trigger.type == "time" else self._watch(job, trigger)
            self._tasks[job] = asyncio.create_task(work)
        self._is_starting = False
        for job in self._tasks.keys() - wanted:
            self._tasks[job].cancel()
            await asyncio.wait([self._tasks[job]])
            del self._tasks[job]
        return REGISTRY_INTERVAL

    def _current_target(self, job: _TriggerJob) -> TriggerTarget | None:
        """None as soon as a reload has removed the trigger."""
        target = all_targets(self._hosts()).get(job.target)
        return target if target and job.trigger in target.node.agentpool_automation.triggers else None

    async def _run_schedule(self, job: _TriggerJob, trigger: TimeTriggerConfig, since: datetime | None) -> None:
        after: datetime | None = None

        async def fire_if_due() -> float:
            nonlocal after
            if not (target := self._current_target(job)):
                return REGISTRY_INTERVAL
            if after is None:
                stored = await self._database.write(handled_until, job.target, trigger, now())
                after = max(stored, since or stored)
            if tick := last_tick(trigger, after, now()):
                event = tick_event(target, trigger, tick)
                admission = await self._database.write(claim_tick, event, trigger, tick, now())
                after = tick
                if admission:
                    await self._firings.start_unattended(event, admission)
            upcoming = next(trigger.ticks(after), None)
            return min((upcoming - now()).total_seconds(), CLOCK_INTERVAL) if upcoming else CLOCK_INTERVAL

        await poll_forever(f"fire the trigger {effective_name(trigger)} of {job.target.node}", fire_if_due)

    async def _watch(self, job: _TriggerJob, trigger: FileTriggerConfig) -> None:
        watcher: FileWatcher | None = None
        key, name, is_saved = _progress_key(*job), effective_name(trigger), False
        guard, held = LoopGuard(), list[WatchedFileChange]()

        async def changes_to_fire(watcher: FileWatcher, changes: list[WatchedFileChange]) -> list[WatchedFileChange]:
            nonlocal held, is_saved
            if not changes or changes == held:
                return []
            since = min(change.time or now() for change in changes)
            periods = await self._database.read(tool_periods, job.target, name, since)
            own = [change for change in changes if any(period.has_made(change) for period in periods)]
            for change in own:
                watcher.mark_handled(change)
                is_saved = False
            others = [change for change in changes if change not in own]
            firing = guard.may_fire(others, periods)
            if held := sorted({*others} - {*firing}):
                logger.warning("The trigger %s of %s fires itself. %s", name, job.target.node, LOOPING)
                await self._database.write(record_skip, job.target, name, LOOPING)
            return firing

        async def scan() -> float:
            nonlocal watcher, is_saved
            if not (target := self._current_target(job)):
                return REGISTRY_INTERVAL
            folder, began = self._hosts().manifest.folder_of(target.node.name), time.monotonic()
            if watcher is None:
                saved = await self._database.read(shared_timestamps.get, key)
                watcher = await asyncio.to_thread(FileWatcher, trigger, folder, self._database.path)
                if saved and saved.note:
                    await asyncio.to_thread(watcher.restore, saved.note)
            changes = await asyncio.to_thread(watcher.changes, began)
            delay = max(SCAN_INTERVAL, (time.monotonic() - began) / MAX_SCAN_LOAD)
            for change in await changes_to_fire(watcher, changes):
                path = well_formed(watcher.relative_name(change.path))
                prompt, variables = f"The file {path} was {change.kind}.", {"path": path, "change": change.kind}
                event = TriggerEvent.of(target, trigger, f"{path} {change.version}", prompt, variables)
                admission = await self._database.write(admit, event)
                if isinstance(admission, Fired) and admission.reason == QUEUE_FULL:
                    break  # a later scan finds the change again
                watcher.mark_handled(change)
                is_saved = False
                await self._firings.start_unattended(event, admission)
            if not is_saved:
                await self._database.write(shared_timestamps.put, key, now(), await asyncio.to_thread(watcher.snapshot))
                is_saved = True
            return delay

        await poll_forever(f"fire the trigger {name} of {job.target.node}", scan)


def last_tick(trigger: TimeTriggerConfig, after: datetime, until: datetime) -> datetime | None:
    """The last tick in a period. A long period is searched from its end, since it may hold millions."""
    for start in (*(until - span for span in _SEARCH_SPANS if until - span > after), after):
        if last := deque(takewhile(lambda tick: tick <= until, trigger.ticks(start)), maxlen=1):
            return last[0]
    return None


def tick_event(target: TriggerTarget, trigger: TimeTriggerConfig, tick: datetime) -> TriggerEvent:
    variables = {"prompt": trigger.prompt, "time": tick.astimezone(ZoneInfo(trigger.effective_timezone)).isoformat()}
    return TriggerEvent.of(target, trigger, tick.isoformat(), trigger.prompt, variables)


def handled_until(connection: Connection, target: TargetKey, trigger: TimeTriggerConfig, now: datetime) -> datetime:
    """The time up to which a schedule's ticks have been handled. A new or changed schedule is stored to begin now."""
    if stored := shared_timestamps.get(connection, _progress_key(target, trigger)):
        return stored.at
    shared_timestamps.put(connection, _progress_key(target, trigger), now)
    return now


def claim_tick(
    connection: Connection, event: TriggerEvent, trigger: TimeTriggerConfig, tick: datetime, now: datetime
) -> Admission | None:
    """Admit a tick. None if this tick or a later one has already been handled."""
    if not shared_timestamps.advance(connection, _progress_key(event.target.key, trigger), tick):
        return None
    if trigger.skip_missed and now - tick > MISSED_AFTER:
        return record_skip(connection, event.target.key, event.trigger, MISSED)
    return admit(connection, event)


def set_schedule(connection: Connection, target: TargetKey, trigger: TimeTriggerConfig | None, now: datetime) -> None:
    """Make this the target's only schedule. Unless it was already enabled, it begins now."""
    enabled = [trigger] if trigger and trigger.enabled else []
    shared_timestamps.keep_only(connection, "tick", [_progress_key(target, t) for t in enabled], **target._asdict())
    for each in enabled:
        handled_until(connection, target, each, now)


def end_pause(connection: Connection, target: TargetKey, now: datetime) -> None:
    """The ticks during the pause count as handled, including those at which no daemon was running."""
    if is_paused(connection, target):
        shared_timestamps.remove(connection, target.timestamp("pause"))
        for key in shared_timestamps.keys(connection, "tick", **target._asdict()):
            shared_timestamps.advance(connection, key, now)


def _progress_key(target: TargetKey, trigger: TimeTriggerConfig | FileTriggerConfig) -> TimestampKey:
    """The key of a trigger's progress. With another schedule or other files it differs, so the trigger starts anew."""
    if trigger.type == "time":
        return target.timestamp("tick", effective_name(trigger), f"{trigger.timezone} {trigger.schedule}")
    watched = stable_id(trigger.paths, trigger.extensions, trigger.ignore_paths, trigger.recursive)
    return target.timestamp("watch", effective_name(trigger), watched)


def _remove_other_progress(connection: Connection, enabled: Collection[_TriggerJob]) -> None:
    """Delete the progress of all other triggers, so that one that is enabled again has missed nothing."""
    keys = {_progress_key(*job) for job in enabled}
    shared_timestamps.keep_only(connection, "tick", keys)
    shared_timestamps.keep_only(connection, "watch", keys)
