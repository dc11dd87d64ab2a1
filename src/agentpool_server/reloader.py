"""When a daemon reads its manifest again: on request, and if it watches, when one of its files changes."""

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

LOOK_EVERY = 0.4
KEPT = "The manifest was not reloaded, and the old one stays in use."

Stamps = dict[Path, tuple[int, int, int] | None]


class ManifestReloader:
    def __init__(self, pool: AgentPool, *, watch: bool) -> None:
        self._pool = pool
        self._watch = watch
        self._asked = asyncio.Event()
        self._files = self._watched() if watch else set[Path]()
        self._loaded = self._stamps() | (self._code() if watch else {})

    def ask(self) -> None:
        """Any number of requests during a reload lead to one more."""
        self._asked.set()

    async def serve(self) -> None:
        while True:
            await (self._changed_or_asked() if self._watch else self._asked.wait())
            self._asked.clear()
            before = await asyncio.to_thread(self._stamps)
            faulty = await self._reload()
            if self._watch:
                self._files = self._watched() | faulty
                # The earlier stamps count, so that an edit during the reload is noticed.
                self._loaded = {path: before.get(path, stamp) for path, stamp in self._stamps().items()}

    async def _changed_or_asked(self) -> None:
        last = self._loaded
        while not self._asked.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(LOOK_EVERY):
                    await self._asked.wait()
            previous, last = last, await asyncio.to_thread(self._stamps)
            if last != self._loaded and last == previous:  # the editor has finished writing
                return

    async def _reload(self) -> set[Path]:
        """Give the files that have mistakes."""
        try:
            pending = await self._pool.reload()
        except ManifestError as error:
            logger.error("%s\n%s", KEPT, error)
            return {Path(problem.file) for problem in error.problems}
        except Exception as error:  # whatever the new nodes raise as they start, the old ones go on
            logger.error("%s %s", KEPT, error, exc_info=not isinstance(error, AgentPoolError))
            return set()
        for warning in self._pool.manifest.warnings:
            logger.warning("%s", warning)
        if pending:
            logger.warning("These settings keep their old values until a restart: %s", ", ".join(pending))
        logger.info("Reloaded the manifest. Serving %s", ", ".join(self._pool))
        return set()

    def _watched(self) -> set[Path]:
        return self._pool.manifest.files().union(self._code())

    def _code(self) -> Stamps:
        from agentpool.environment.folders import PoolCode

        return PoolCode(self._pool.manifest).stamps()

    def _stamps(self) -> Stamps:
        manifest = self._pool.manifest
        in_homes = manifest.folder.glob("*/*") if self._watch and manifest.path == manifest.folder else ()
        return dict(map(_stamp, self._files.union(_definitions(in_homes))))


def _definitions(paths: Iterable[Path]) -> Iterable[Path]:
    from agentpool.manifest.discovery import ENTRIES

    return (path for path in paths if path.name in (*ENTRIES, "agent.py", "prompts.json"))


def _stamp(path: Path) -> tuple[Path, tuple[int, int, int] | None]:
    try:
        status = path.stat()
    except OSError:
        return path, None
    return path, (status.st_mtime_ns, status.st_size, status.st_ino)
