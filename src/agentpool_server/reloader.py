"""Reloads a daemon's manifest on request and, with `--reload`, when one of its files changes."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from agentpool.errors import AgentPoolError, ManifestError

if TYPE_CHECKING:
    from agentpool.pool import AgentPool

logger = logging.getLogger(__name__)

POLL_INTERVAL = 0.4
RELOAD_FAILED = "The manifest was not reloaded, and the old one stays in use."

Stamps = dict[Path, tuple[int, int, int] | None]
"""Each file's modification time, size and inode, or None if it is missing."""


class ManifestReloader:
    def __init__(self, pool: AgentPool, *, watch: bool) -> None:
        self._pool = pool
        self._watch = watch
        self._requested = asyncio.Event()
        self._files = self._watched_files() if watch else set[Path]()
        self._loaded = self._stamps() | (self._code_stamps() if watch else {})

    def request(self) -> None:
        """Request a reload. All requests that arrive during a reload lead to a single further reload."""
        self._requested.set()

    async def serve(self) -> None:
        while True:
            await (self._wait_for_change_or_request() if self._watch else self._requested.wait())
            self._requested.clear()
            before = await asyncio.to_thread(self._stamps)
            faulty = await self._reload()
            if self._watch:
                self._files = self._watched_files() | faulty
                # Prefer the earlier stamps, so that an edit during the reload is noticed.
                self._loaded = {path: before.get(path, stamp) for path, stamp in self._stamps().items()}

    async def _wait_for_change_or_request(self) -> None:
        last = self._loaded
        while not self._requested.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_INTERVAL):
                    await self._requested.wait()
            previous, last = last, await asyncio.to_thread(self._stamps)
            if last != self._loaded and last == previous:  # the editor has finished writing
                return

    async def _reload(self) -> set[Path]:
        """Reload and log the outcome. Returns the files that contain errors, so that they are watched too."""
        try:
            pending = await self._pool.reload()
        except ManifestError as error:
            logger.error("%s\n%s", RELOAD_FAILED, error)
            return {Path(problem.file) for problem in error.problems}
        except Exception as error:  # the old nodes keep serving, whatever the new nodes raise on startup
            logger.error("%s %s", RELOAD_FAILED, error, exc_info=not isinstance(error, AgentPoolError))
            return set()
        for warning in self._pool.manifest.warnings:
            logger.warning("%s", warning)
        if pending:
            logger.warning("These settings keep their old values until a restart: %s", ", ".join(pending))
        logger.info("Reloaded the manifest. Serving %s", ", ".join(self._pool))
        return set()

    def _watched_files(self) -> set[Path]:
        return self._pool.manifest.files().union(self._code_stamps())

    def _code_stamps(self) -> Stamps:
        from agentpool.environment.folders import PoolCode

        return PoolCode(self._pool.manifest).stamps()

    def _stamps(self) -> Stamps:
        manifest = self._pool.manifest
        in_agent_folders = manifest.folder.glob("*/*") if self._watch and manifest.path == manifest.folder else ()
        return dict(map(_stamp, self._files.union(_definition_files(in_agent_folders))))


def _definition_files(paths: Iterable[Path]) -> Iterable[Path]:
    from agentpool.manifest.root import AGENT_FILES

    return (path for path in paths if path.name in (*AGENT_FILES, "agent.py", "prompts.json"))


def _stamp(path: Path) -> tuple[Path, tuple[int, int, int] | None]:
    try:
        status = path.stat()
    except OSError:
        return path, None
    return path, (status.st_mtime_ns, status.st_size, status.st_ino)
