"""Keeps a task for each time and file trigger of the nodes in the current registry.

Cron. Every process works out the ticks, and the one that moves the schedule's mark on to a tick fires it.

Files that change. They are polled: that works on shared volumes, and every process sees the same stamps.
"""

from __future__ import annotations

import asyncio
import json
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple
from zoneinfo import ZoneInfo

from sqlalchemy import Connection

from agentpool.automation.firings import QUEUE_FULL, Admitted, Fired, FiringService, TriggerEvent, admit, note_skip
from agentpool.automation.loops import keep_doing
from agentpool.automation.outbox import digest
from agentpool.automation.targets import TriggerTarget, posts_in
from agentpool.manifest.triggers import FileTriggerConfig, TimeTriggerConfig, name_of
from agentpool.messages import now, well_formed
from agentpool.nodes.node import HostLookup
from agentpool.store import shared_timestamps
from agentpool.store.database import Database

LATE = timedelta(minutes=1)
"""A tick that no process has fired within this time was missed."""
MISSED = "It was due while no daemon was running."

_SPANS = (timedelta(minutes=1), timedelta(hours=1), timedelta(days=1), timedelta(days=32))


def last_tick(trigger: TimeTriggerConfig, after: datetime, until: datetime) -> datetime | None:
    """The last tick in a period. A long period is searched from its end, since it may hold millions."""
    for start in (*(until - span for span in _SPANS if until - span > after), after):
        if last := deque(takewhile(lambda tick: tick <= until, trigger.ticks(start)), maxlen=1):
            return last[0]
    return None


def cause_at(post: TriggerTarget, trigger: TimeTriggerConfig, tick: datetime) -> TriggerEvent:
    variables = {"prompt": trigger.prompt, "time": tick.astimezone(ZoneInfo(trigger.effective_timezone)).isoformat()}
    return TriggerEvent.of(post, trigger, tick.isoformat(), trigger.prompt, variables)


def resume_from(connection: Connection, post: TriggerTarget, trigger: TimeTriggerConfig, now: datetime) -> datetime:
    """The time up to which the schedule has been dealt with. A new or changed one begins now."""
    if mark := shared_timestamps.get(connection, "tick", _key(post.key, trigger)):
        return mark.at
    shared_timestamps.advance(connection, "tick", _key(post.key, trigger), now)
    return now


def claim(
    connection: Connection, cause: TriggerEvent, trigger: TimeTriggerConfig, tick: datetime, now: datetime
) -> Admitted | None:
    """None if this tick or a later one has been dealt with."""
    if not shared_timestamps.advance(connection, "tick", _key(cause.post.key, trigger), tick):
        return None
    if trigger.skip_missed and now - tick > LATE:
        return note_skip(connection, cause.post.key, cause.trigger, MISSED)
    return admit(connection, cause)


def forget_others(connection: Connection, running: Iterable[tuple[str, TimeTriggerConfig]]) -> None:
    """Drop the marks of all schedules but these, each with its post, so that one that returns has missed nothing."""
    shared_timestamps.keep_only(connection, "tick", {_key(post, trigger) for post, trigger in running})


def set_schedule(connection: Connection, post: str, trigger: TimeTriggerConfig | None, now: datetime) -> None:
    """Make this a post's only schedule. Unless it was on already, it begins now."""
    wanted = {_key(post, trigger)} if trigger and trigger.enabled else set[str]()
    known = shared_timestamps.keys(connection, "tick", post)
    for key in known - wanted:
        shared_timestamps.remove(connection, "tick", key)
    for key in wanted - known:
        shared_timestamps.advance(connection, "tick", key, now)


def end_pause(connection: Connection, post: str, now: datetime) -> None:
    """The ticks of the pause count as dealt with, also those that no daemon was there to skip."""
    if shared_timestamps.get(connection, "pause", post):
        shared_timestamps.remove(connection, "pause", post)
        for key in shared_timestamps.keys(connection, "tick", post):
            shared_timestamps.advance(connection, "tick", key, now)


def _key(post: str, trigger: TimeTriggerConfig) -> str:
    return f"{name_of(trigger)} {trigger.timezone} {trigger.schedule} {post}"


Stamp = tuple[int, int, int]


class WatchedFileChange(NamedTuple):
    path: Path
    before: Stamp | None
    after: Stamp | None

    @property
    def kind(self) -> str:
        return "deleted" if self.after is None else "modified" if self.before else "added"

    @property
    def version(self) -> str:
        """Tells it from the file's other changes."""
        return str(self.after) if self.after else f"without {self.before}"


class FileWatcher:
    """What one trigger knows of its files. Its methods block."""

    def __init__(self, trigger: FileTriggerConfig, folder: Path, database: Path | None) -> None:
        self._trigger = trigger
        self._folder = folder
        self._database = database
        self._suffixes = tuple(f".{extension.lstrip('.').lower()}" for extension in trigger.extensions)
        self._known = dict(self._stamps())
        self._changing: dict[Path, tuple[Stamp | None, float]] = {}

    def changes(self, clock: float) -> list[WatchedFileChange]:
        """Those that have come to rest, and have not been passed to `done`."""
        found = dict(self._stamps())
        differing = {
            path: found.get(path) for path in {*found, *self._known} if found.get(path) != self._known.get(path)
        }
        self._changing = {
            path: seen if (seen := self._changing.get(path)) and seen[0] == stamp else (stamp, clock)
            for path, stamp in differing.items()
        }
        return [
            WatchedFileChange(path, self._known.get(path), stamp)
            for path, (stamp, since) in sorted(self._changing.items())
            if clock - since >= self._trigger.debounce / 1000
        ]

    def done(self, change: WatchedFileChange) -> None:
        if change.after:
            self._known[change.path] = change.after
        else:
            del self._known[change.path]

    def snapshot(self) -> str:
        """The files as they have been dealt with, for `resume_from`."""
        files = {self.name_of(path): stamp for path, stamp in self._known.items()}
        return json.dumps({"roots": self._roots(), "files": files})

    def resume_from(self, snapshot: str) -> None:
        """Count what differs from a snapshot as changed, unless that is of another copy of the folders."""
        saved = json.loads(snapshot)
        if any(then not in (None, now) for then, now in zip(saved["roots"], self._roots(), strict=True)):
            return
        found = {self.name_of(path): (path, stamp) for path, stamp in self._known.items()}
        self._known.clear()
        for name, (modified, changed, size) in saved["files"].items():
            path, stamp = found.get(name, (self._folder / name, None))
            # Mounting a volume may set every file's owner, which moves its change time.
            is_same = stamp and (stamp[0], stamp[2]) == (modified, size)
            self._known[path] = stamp if stamp and is_same else (modified, changed, size)

    def _roots(self) -> list[int | None]:
        """The inode of each watched folder, or of a watched file's folder. None for a path that does not exist."""

        def inode(path: Path) -> int | None:
            with suppress(OSError):
                return (path.parent if path.is_file() else path).stat().st_ino
            return None

        return [inode(self._folder / path) for path in self._trigger.paths]

    def name_of(self, path: Path) -> str:
        return Path(os.path.relpath(path, self._folder)).as_posix()

    def _stamps(self) -> Iterator[tuple[Path, Stamp]]:
        for path in self._files():
            if path.name.lower().endswith(self._suffixes or "") and not self._is_ours(path):
                with suppress(OSError):
                    status = path.stat()
                    yield path, (status.st_mtime_ns, status.st_ctime_ns, status.st_size)

    def _files(self) -> Iterator[Path]:
        for root in (self._folder / path for path in self._trigger.paths):
            if root.is_file():
                yield root
            for parent, folders, files in os.walk(root):
                here = Path(parent)
                folders[:] = [name for name in folders if self._trigger.recursive and self._counts(here / name)]
                yield from filter(self._counts, (here / name for name in files))

    def _counts(self, path: Path) -> bool:
        spellings = (path.name, self.name_of(path), path.as_posix())
        patterns = (pattern.removeprefix("./").rstrip("/") for pattern in self._trigger.ignore_paths)
        if path.name.startswith(".") or path.name == "__pycache__":
            return False
        return not any(fnmatchcase(spelling, pattern) for pattern in patterns for spelling in spellings)

    def _is_ours(self, path: Path) -> bool:
        """Each run writes to the database, which would fire the next."""
        database = self._database
        return bool(
            database and path.name.startswith(database.name) and path.parent.resolve() == database.parent.resolve()
        )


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
            await self._database.write(forget_others, running)
            watching = {_watch_key(job.post, job.trigger) for job in wanted if job.trigger.type == "file"}
            await self._database.write(shared_timestamps.keep_only, "watch", watching)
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
                reached = await self._database.write(resume_from, post, trigger, now())
                after = max(reached, since or reached)
            if tick := last_tick(trigger, after, now()):
                cause = cause_at(post, trigger, tick)
                admitted = await self._database.write(claim, cause, trigger, tick, now())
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
                saved = await self._database.read(shared_timestamps.get, "watch", key)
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
                await self._database.write(
                    shared_timestamps.put, "watch", key, now(), await asyncio.to_thread(watch.snapshot)
                )
                is_saved = True
            return pause

        await keep_doing(f"fire the trigger {name_of(trigger)} of {job.post}", scan)
