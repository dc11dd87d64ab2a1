"""Files that change. They are polled: that works on shared volumes, and every process sees the same stamps."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from agentpool.manifest.triggers import FileTriggerConfig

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
