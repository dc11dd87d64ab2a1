"""Detects changes to the files of a file trigger, and keeps the trigger's own runs from firing it without end.

Files are polled, which works on shared volumes and gives every process the same view of a change.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection

from agentpool.automation.targets import TargetKey
from agentpool.manifest.triggers import FileTriggerConfig
from agentpool.messages import ToolCall, now
from agentpool.store import firings, runs

MAX_CHAINED_RUNS = 10
"""How many of a trigger's runs may fire it, with no change from outside in between."""
CLOCK_SLACK = timedelta(milliseconds=20)
"""Files get their times from a coarse clock, which lags."""

FileStamp = tuple[int, int, int]
"""A file's modification time, change time and size."""


class WatchedFileChange(NamedTuple):
    path: Path
    before: FileStamp | None
    after: FileStamp | None

    @property
    def kind(self) -> str:
        return "deleted" if self.after is None else "modified" if self.before else "added"

    @property
    def version(self) -> str:
        """Distinguishes this change from the file's other changes."""
        return str(self.after) if self.after else f"without {self.before}"

    @property
    def time(self) -> datetime | None:
        """None for a deletion, which leaves no time behind."""
        return self.after and datetime.fromtimestamp(self.after[1] / 1e9, UTC)


class ToolPeriod(NamedTuple):
    """The period in which one of a run's tool calls was running."""

    run_id: str
    call: ToolCall
    start: datetime
    end: datetime

    def covers(self, change: WatchedFileChange) -> bool:
        return change.time is not None and self.start - CLOCK_SLACK <= change.time <= self.end

    def has_made(self, change: WatchedFileChange) -> bool:
        """Whether this call certainly made the change. Only a tool that names the file that it edits shows that."""
        is_edit = self.call.kind == "edit" and self.covers(change)
        return is_edit and os.path.realpath(change.path) in map(os.path.realpath, self.call.paths)


def tool_periods(connection: Connection, target: TargetKey, trigger: str, since: datetime) -> list[ToolPeriod]:
    """The calls of a trigger's runs since then. A delegation is left out, since the delegate's own calls are listed."""
    statuses = firings.runs_since(connection, *target, trigger, since)
    messages = list(runs.messages_of(connection, list(statuses)))
    results = {result.call_id: (result, m.created_at) for _, m in messages for result in m.results}
    periods: list[ToolPeriod] = []
    for run_id, message in messages:
        for call in message.calls:
            result, end = results.get(call.id, (None, now()))
            has_run = result.outcome != "rejected" if result else statuses[run_id] == "running"
            if has_run and call.kind != "delegate":
                periods.append(ToolPeriod(run_id, call, message.created_at, end))
    return periods


class LoopGuard:
    """Notices that a trigger's runs keep changing its files.

    A change during a tool call may also be a user's, so it is never dropped. It is held back until a file changes
    while no tool call is running.
    """

    def __init__(self) -> None:
        self._chained_runs: set[str] = set()

    def may_fire(self, changes: Sequence[WatchedFileChange], periods: Sequence[ToolPeriod]) -> list[WatchedFileChange]:
        """The changes that are not held back. A deletion never is, since deletions alone cannot form a loop."""
        suspects = [{each.run_id for each in periods if each.covers(change)} for change in changes if change.after]
        self._chained_runs = self._chained_runs.union(*suspects) if all(suspects) else set()
        return [change for change in changes if len(self._chained_runs) < MAX_CHAINED_RUNS or not change.after]


class FileWatcher:
    """Compares one trigger's files with their last handled state. Its methods block."""

    def __init__(self, trigger: FileTriggerConfig, folder: Path, database: Path | None) -> None:
        self._trigger = trigger
        self._folder = folder
        self._database = database
        self._suffixes = tuple(f".{extension.lstrip('.').lower()}" for extension in trigger.extensions)
        self._handled = dict(self._scan())
        self._changing: dict[Path, tuple[FileStamp | None, float]] = {}
        """The stamp of each changed file, and when that stamp was first seen."""

    def changes(self, clock: float) -> list[WatchedFileChange]:
        """The changes that have outlasted the debounce time, and have not been passed to `mark_handled`."""
        found = dict(self._scan())
        differing = {
            path: found.get(path) for path in {*found, *self._handled} if found.get(path) != self._handled.get(path)
        }
        self._changing = {
            path: seen if (seen := self._changing.get(path)) and seen[0] == stamp else (stamp, clock)
            for path, stamp in differing.items()
        }
        return [
            WatchedFileChange(path, self._handled.get(path), stamp)
            for path, (stamp, since) in sorted(self._changing.items())
            if clock - since >= self._trigger.debounce / 1000
        ]

    def mark_handled(self, change: WatchedFileChange) -> None:
        if change.after:
            self._handled[change.path] = change.after
        else:
            del self._handled[change.path]

    def snapshot(self) -> str:
        """The handled state as JSON, for `restore`."""
        files = {self.relative_name(path): stamp for path, stamp in self._handled.items()}
        return json.dumps({"roots": self._root_inodes(), "files": files})

    def restore(self, snapshot: str) -> None:
        """Treat what differs from a snapshot as changed. A snapshot of another copy of the folders is ignored."""
        saved = json.loads(snapshot)
        if any(old not in (None, new) for old, new in zip(saved["roots"], self._root_inodes(), strict=True)):
            return
        found = {self.relative_name(path): (path, stamp) for path, stamp in self._handled.items()}
        self._handled.clear()
        for name, (modified, changed, size) in saved["files"].items():
            path, stamp = found.get(name, (self._folder / name, None))
            # Mounting a volume may set every file's owner, which moves its change time.
            is_same = stamp and (stamp[0], stamp[2]) == (modified, size)
            self._handled[path] = stamp if stamp and is_same else (modified, changed, size)

    def relative_name(self, path: Path) -> str:
        return Path(os.path.relpath(path, self._folder)).as_posix()

    def _root_inodes(self) -> list[int | None]:
        """The inode of each watched folder, or of a watched file's folder. None for a path that does not exist."""

        def inode(path: Path) -> int | None:
            with suppress(OSError):
                return (path.parent if path.is_file() else path).stat().st_ino
            return None

        return [inode(self._folder / path) for path in self._trigger.paths]

    def _scan(self) -> Iterator[tuple[Path, FileStamp]]:
        for path in self._files():
            if path.name.lower().endswith(self._suffixes or "") and not self._is_database_file(path):
                with suppress(OSError):
                    status = path.stat()
                    yield path, (status.st_mtime_ns, status.st_ctime_ns, status.st_size)

    def _files(self) -> Iterator[Path]:
        for root in (self._folder / path for path in self._trigger.paths):
            if root.is_file():
                yield root
            for parent, folders, files in os.walk(root):
                here = Path(parent)
                folders[:] = [name for name in folders if self._trigger.recursive and self._is_watched(here / name)]
                yield from filter(self._is_watched, (here / name for name in files))

    def _is_watched(self, path: Path) -> bool:
        if path.name.startswith(".") or path.name == "__pycache__":
            return False
        spellings = (path.name, self.relative_name(path), path.as_posix())
        patterns = (pattern.removeprefix("./").rstrip("/") for pattern in self._trigger.ignore_paths)
        return not any(fnmatchcase(spelling, pattern) for pattern in patterns for spelling in spellings)

    def _is_database_file(self, path: Path) -> bool:
        """Each run writes to the database, so watching it would make each run fire the next."""
        database = self._database
        return bool(
            database and path.name.startswith(database.name) and path.parent.resolve() == database.parent.resolve()
        )
