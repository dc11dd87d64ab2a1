"""Keeps a task for each time and file trigger of the nodes in the current registry."""

from __future__ import annotations

import asyncio
import time
from datetime import datetime, timedelta
from typing import NamedTuple

from agentpool.automation import schedules
from agentpool.automation.firings import QUEUE_FULL, Fired, FiringService, TriggerEvent, admit
from agentpool.automation.loops import keep_doing
from agentpool.automation.outbox import digest
from agentpool.automation.posts import TriggerTarget, posts_in
from agentpool.automation.watches import FileWatcher
from agentpool.manifest.triggers import FileTriggerConfig, TimeTriggerConfig, name_of
from agentpool.messages import now, well_formed
from agentpool.nodes.host import HostLookup
from agentpool.store import Database, marks

LOOK_EVERY = 1
"""Seconds between looks at the registry."""
CLOCK_EVERY = 10
"""Seconds between looks at the clock, which may be set, or stand still while a laptop sleeps."""
SWEEP_EVERY = 60
"""Seconds between looks for the marks of triggers that are off, which a replica with an older manifest leaves."""
SCAN_EVERY = 0.5
SCAN_SHARE = 0.05
"""The most of a core that the scans of one trigger take."""


class _Job(NamedTuple):
    post: str
    trigger: TimeTriggerConfig | FileTriggerConfig


def _watch_key(post: str, trigger: FileTriggerConfig) -> str:
    """A trigger that watches other files than before starts from now."""
    watched = digest(trigger.paths, trigger.extensions, trigger.ignore_paths, trigger.recursive)
    return f"{name_of(trigger)} {watched} {post}"


class TriggerScheduler:
    def __init__(self, database: Database, hosts: HostLookup, firings: FiringService) -> None:
        self._database = database
        self._hosts = hosts
        self._firings = firings
        self._tasks: dict[_Job, asyncio.Task[None]] = {}
        self._starting = True
        self._next_sweep = 0.0

    async def serve(self) -> None:
        try:
            await keep_doing("read the triggers", self._round)
        finally:
            for task in self._tasks.values():
                task.cancel()
            await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def _round(self) -> float:
        wanted = {
            _Job(key, trigger)
            for key, post in posts_in(self._hosts()).items()
            for trigger in post.node.automation.triggers
            if trigger.enabled and trigger.type != "webhook"
        }
        if self._tasks.keys() - wanted or time.monotonic() >= self._next_sweep:
            running = [(job.post, job.trigger) for job in wanted if job.trigger.type == "time"]
            await self._database.write(schedules.forget_others, running)
            watching = {_watch_key(job.post, job.trigger) for job in wanted if job.trigger.type == "file"}
            await self._database.write(marks.keep_only, "watch", watching)
            self._next_sweep = time.monotonic() + SWEEP_EVERY
        # One that appears later was off on purpose until now, and has missed nothing.
        since = None if self._starting else now() - timedelta(seconds=2 * LOOK_EVERY)
        for job in wanted - self._tasks.keys():
            trigger = job.trigger
            work = self._keep_time(job, trigger, since) if trigger.type == "time" else self._keep_watch(job, trigger)
            self._tasks[job] = asyncio.create_task(work)
        self._starting = False
        for job in self._tasks.keys() - wanted:
            self._tasks[job].cancel()
            await asyncio.wait([self._tasks[job]])
            del self._tasks[job]
        return LOOK_EVERY

    def _post(self, job: _Job) -> TriggerTarget | None:
        """None from the moment that a reload takes the trigger away."""
        post = posts_in(self._hosts()).get(job.post)
        return post if post and job.trigger in post.node.automation.triggers else None

    async def _keep_time(self, job: _Job, trigger: TimeTriggerConfig, since: datetime | None) -> None:
        after: datetime | None = None

        async def look() -> float:
            nonlocal after
            if not (post := self._post(job)):
                return LOOK_EVERY
            if after is None:
                reached = await self._database.write(schedules.resume_from, post, trigger, now())
                after = max(reached, since or reached)
            if tick := schedules.last_tick(trigger, after, now()):
                cause = schedules.cause_at(post, trigger, tick)
                admitted = await self._database.write(schedules.claim, cause, trigger, tick, now())
                after = tick
                if admitted:
                    await self._firings.launch(cause, admitted)
            upcoming = next(trigger.ticks(after), None)
            return min((upcoming - now()).total_seconds(), CLOCK_EVERY) if upcoming else CLOCK_EVERY

        await keep_doing(f"fire the trigger {name_of(trigger)} of {job.post}", look)

    async def _keep_watch(self, job: _Job, trigger: FileTriggerConfig) -> None:
        watch: FileWatcher | None = None
        key, is_saved = _watch_key(job.post, trigger), False

        async def scan() -> float:
            nonlocal watch, is_saved
            if not (post := self._post(job)):
                return LOOK_EVERY
            folder, began = self._hosts().manifest.folder_of(post.node.name), time.monotonic()
            if watch is None:
                saved = await self._database.read(marks.get, "watch", key)
                watch = await asyncio.to_thread(FileWatcher, trigger, folder, self._database.path)
                if saved and saved.note:
                    await asyncio.to_thread(watch.resume_from, saved.note)
            changes = await asyncio.to_thread(watch.changes, began)
            pause = max(SCAN_EVERY, (time.monotonic() - began) / SCAN_SHARE)
            for change in changes:
                path = well_formed(watch.name_of(change.path))
                said, variables = f"The file {path} was {change.kind}.", {"path": path, "change": change.kind}
                cause = TriggerEvent.of(post, trigger, f"{path} {change.version}", said, variables)
                admitted = await self._database.write(admit, cause)
                if isinstance(admitted, Fired) and admitted.reason == QUEUE_FULL:
                    break  # a later scan finds the change again
                watch.done(change)
                is_saved = False
                await self._firings.launch(cause, admitted)
            if not is_saved:
                await self._database.write(marks.put, "watch", key, now(), await asyncio.to_thread(watch.snapshot))
                is_saved = True
            return pause

        await keep_doing(f"fire the trigger {name_of(trigger)} of {job.post}", scan)
