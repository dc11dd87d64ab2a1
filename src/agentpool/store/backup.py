"""Copies a SQLite database that may be in use into one file that a daemon can serve, and recognizes such a file."""

from __future__ import annotations

import os
import sqlite3
import stat
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from agentpool.errors import InvalidRequest, Unavailable
from agentpool.store import migrations, schema
from agentpool.store.sqlite import LOCK_TIMEOUT

_SIDE_FILES = ("-wal", "-shm", "-journal")
_APPLICATION_ID = b"agpl"
"""Marks a backup, in the place that SQLite's header has for the name of a file's program."""
_APPLICATION_ID_OFFSET = 68
_SMALLEST_PAGE = 512
_SMALLEST_BACKUP = 64 * _SMALLEST_PAGE  # every table and index takes a page


def back_up(source: Path, target: Path, *, overwrite: bool = False) -> None:
    """Write one snapshot of `source`, without blocking its writers. `target` appears whole or not at all.

    Raises:
        InvalidRequest: The source holds no pool, or the target exists or is in use.
        Unavailable: Either file failed.
    """
    try:
        _check_paths(source, target, overwrite)
        # A private folder beside the target, so that the last step is a rename.
        with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as folder:
            (copy := Path(folder, "backup.db")).touch(0o600)
            _write_snapshot(source, copy)
            with copy.open("r+b") as file:
                os.fsync(file.fileno())
            copy.replace(target)
    except (OSError, sqlite3.Error) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise Unavailable(f"Cannot back up {source} to {target}: {reason}.") from error


def may_be_backup(status: os.stat_result) -> bool:
    """Whether a file has the size of a database. This rules out nearly all files without opening them."""
    return stat.S_ISREG(status.st_mode) and status.st_size >= _SMALLEST_BACKUP and status.st_size % _SMALLEST_PAGE == 0


def is_backup(path: Path) -> bool:
    """Whether `back_up` wrote this file or the one that it is a copy of. Never pass a database that is in use.

    Closing a file releases this process's locks on it, so a file with SQLite's side files is not opened either.
    """
    with suppress(OSError):
        if may_be_backup(path.lstat()) and not any(os.path.lexists(f"{path}{suffix}") for suffix in _SIDE_FILES):
            with open(path, "rb", opener=_open_without_waiting) as file:
                return file.read(100).startswith(_APPLICATION_ID, _APPLICATION_ID_OFFSET)
    return False


def _open_without_waiting(path: str, flags: int) -> int:
    """A shell command may have put a pipe in the file's place."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _check_paths(source: Path, target: Path, overwrite: bool) -> None:
    if not source.is_file():
        raise InvalidRequest(f"There is no database at {source}.")
    if target.is_dir():
        raise InvalidRequest(f"{target} is a folder. Name the file to write.")
    if target.resolve() in (Path(f"{source.resolve()}{suffix}") for suffix in ("", *_SIDE_FILES)):
        raise InvalidRequest(f"{target} is the database itself. Name another file.")
    if target.exists() and not overwrite:
        raise InvalidRequest(f"{target} exists. Name another file, or add --overwrite.")
    for leftover in (Path(f"{target}{suffix}") for suffix in _SIDE_FILES):
        if leftover.exists():  # SQLite would apply it to the new file
            raise InvalidRequest(f"{leftover} shows that {target} is or was in use. Name another file.")


def _write_snapshot(source: Path, copy: Path) -> None:
    with closing(sqlite3.connect(source, LOCK_TIMEOUT, isolation_level=None)) as live:
        if not live.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (migrations.version.name,)).fetchall():
            raise InvalidRequest(f"{source} is not a database of agentpool.")
        live.execute("VACUUM INTO ?", (str(copy.absolute()),))  # which leaves deleted text behind
    with closing(sqlite3.connect(copy, isolation_level=None)) as snapshot:
        # Without the heartbeats, a daemon that serves the copy recovers its runs at once.
        snapshot.execute(f"DELETE FROM {schema.processes.name}")
        snapshot.execute(f"PRAGMA application_id = {int.from_bytes(_APPLICATION_ID)}")
