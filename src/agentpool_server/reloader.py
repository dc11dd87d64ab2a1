"""Reloads a daemon's manifest on request and, with `--reload`, when one of its files changes."""

from __future__ import annotations

import asyncio
import logging
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from agentpool.environment.folders import AGENT_DEFINITION_FILES, PoolCode
from agentpool.errors import AgentPoolError, ManifestError
from agentpool.manifest.imports import Stamp, file_stamp

if TYPE_CHECKING:
    from agentpool.pool import AgentPool

logger = logging.getLogger(__name__)

POLL_INTERVAL = 0.4
RELOAD_FAILED = "The manifest was not reloaded, and the old one stays in use."


class ManifestReloader:
    def __init__(self, pool: AgentPool, *, watch: bool) -> None:
        self._pool = pool
        self._watch = watch
        self._requested = asyncio.Event()
        self._files = self._watched_files() if watch else set[Path]()
        self._loaded = self._stamps() | (PoolCode(pool.manifest).stamps() if watch else {})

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
        return self._pool.manifest.files().union(PoolCode(self._pool.manifest).stamps())

    def _stamps(self) -> dict[Path, Stamp]:
        manifest = self._pool.manifest
        in_agent_folders = manifest.folder.glob("*/*") if self._watch and manifest.path == manifest.folder else ()
        definitions = (path for path in in_agent_folders if path.name in AGENT_DEFINITION_FILES)
        return {path: file_stamp(path) for path in self._files.union(definitions)}
