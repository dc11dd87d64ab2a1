"""Keeps a task for each time and file trigger of the nodes in the current registry."""

from __future__ import annotations

import asyncio
import time
from datetime import datetime, timedelta
from typing import NamedTuple

from agentpool.automation import schedules
from agentpool.automation.firings import Cause, Firings, admit
from agentpool.automation.loops import keep_doing
from agentpool.automation.posts import Post, posts_in
from agentpool.automation.watches import Watch
from agentpool.manifest.triggers import FileTriggerConfig, TimeTriggerConfig, name_of
from agentpool.messages import now, well_formed
from agentpool.nodes.host import Hosts
from agentpool.store import Database

LOOK_EVERY = 1
"""Seconds between looks at the registry."""
CLOCK_EVERY = 10
"""Seconds between looks at the clock, which may be set, or stand still while a laptop sleeps."""
SCAN_EVERY = 0.5
SCAN_SHARE = 0.05
"""The most of a core that the scans of one trigger take."""


class _Job(NamedTuple):
    post: str
    trigger: TimeTriggerConfig | FileTriggerConfig


class Scheduler:
    def __init__(self, database: Database, hosts: Hosts, firings: Firings) -> None:
        self._database = database
        self._hosts = hosts
        self._firings = firings
        self._tasks: dict[_Job, asyncio.Task[None]] = {}
        self._starting = True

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
            for trigger in post.node.duties.triggers
            if trigger.enabled and trigger.type != "webhook"
        }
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

    def _post(self, job: _Job) -> Post | None:
        """None from the moment that a reload takes the trigger away."""
        post = posts_in(self._hosts()).get(job.post)
        return post if post and job.trigger in post.node.duties.triggers else None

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
        watch: Watch | None = None

        async def scan() -> float:
            nonlocal watch
            if not (post := self._post(job)):
                return LOOK_EVERY
            folder, began = self._hosts().manifest.folder_of(post.node.name), time.monotonic()
            watch = watch or await asyncio.to_thread(Watch, trigger, folder, self._database.path)
            changes = await asyncio.to_thread(watch.changes, began)
            pause = max(SCAN_EVERY, (time.monotonic() - began) / SCAN_SHARE)
            for change in changes:
                path = well_formed(watch.name_of(change.path))
                said, variables = f"The file {path} was {change.kind}.", {"path": path, "change": change.kind}
                cause = Cause.of(post, trigger, f"{path} {change.version}", said, variables)
                admitted = await self._database.write(admit, cause)
                watch.done(change)
                await self._firings.launch(cause, admitted)
            return pause

        await keep_doing(f"fire the trigger {name_of(trigger)} of {job.post}", scan)
