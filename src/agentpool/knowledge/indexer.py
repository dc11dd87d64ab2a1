"""`KnowledgeIndexer`: keeps one base's index equal to its files.

Every process looks for changes, and one at a time indexes. A process acts only on what changed since it last looked,
so replicas whose files differ during a deployment do not undo each other's work.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import zip_longest
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, TypeVar

from agentpool.errors import AgentPoolError, Unavailable
from agentpool.ids import stable_id
from agentpool.knowledge.documents import UnreadableDocument, chunks_of, read_document
from agentpool.knowledge.files import DocumentFolders, FileChanged, FoundFile
from agentpool.manifest.knowledge import KnowledgeBaseConfig
from agentpool.store import knowledge
from agentpool.store.database import Database
from agentpool.store.knowledge import CHUNKS_PER_WRITE, Chunk, FileState

if TYPE_CHECKING:
    from agentpool.knowledge.vectors import VectorIndex

logger = logging.getLogger(__name__)

T = TypeVar("T")

FORMAT = 1
"""Raise this when readers, chunks or terms change, so that every file is indexed again."""

_BUSY_PAUSE = 0.25
_MAX_RETRY_DELAY = 60
_EMBEDDING_SLICE = 15
"""Seconds of embedding after which the files are looked at again."""
_PAUSE_PER_SCAN = 50
"""The pause between scans is at least this many times a scan's CPU time."""


class KnowledgeIndexer:
    """Scans one base's files, and indexes and embeds those that have changed."""

    def __init__(
        self,
        database: Database,
        name: str,
        config: KnowledgeBaseConfig,
        folders: DocumentFolders,
        vectors: VectorIndex | None,
        redact: Callable[[str], str],
    ) -> None:
        self.is_ready = False
        self.found_files: int | None = None
        self.error: str | None = None
        """Why the last attempt failed."""
        self.searchable = asyncio.Event()
        """Set once the first attempt has ended."""
        self._database = database
        self._name = name
        self._config = config
        self._folders = folders
        self._vectors = vectors
        self._redact = redact
        self._indexed: dict[str, FoundFile] | None = None
        """The files as they were when this process last found the index equal to them."""
        self._embedded_up_to = 0
        self._scan_time = 0.0

    async def serve(self, process_id: str) -> None:
        """Index, and follow changes, until cancelled."""
        retry_delay = 1
        while True:
            try:
                await self.catch_up(process_id)
            except Exception as error:  # if the loop ended, the index would become outdated without a warning
                self._report(error)
                pause, retry_delay = retry_delay, min(2 * retry_delay, _MAX_RETRY_DELAY)
            else:
                self.error = None
                pause, retry_delay = max(self._config.scan_interval, _PAUSE_PER_SCAN * self._scan_time), 1
            self.searchable.set()
            await asyncio.sleep(pause)

    async def catch_up(self, process_id: str) -> None:
        """Return once the index equals the files. Raises `Unavailable` if the database or the embedder fails."""
        while (found := await asyncio.to_thread(self._scan)) != self._indexed or not self.is_ready:
            self.is_ready, self.found_files = False, len(found)
            try:
                if await self._database.write(knowledge.claim, self._name, process_id):
                    self.is_ready = await self._index_text(found) and await self._embed()
                    self.error = None
            finally:
                with suppress(Unavailable):
                    await self._database.write(knowledge.release, self._name, process_id)
            if self.is_ready:
                return
            await asyncio.sleep(max(_BUSY_PAUSE, 5 * self._scan_time))

    def _scan(self) -> dict[str, FoundFile]:
        started = time.thread_time()
        found = self._folders.scan()
        self._scan_time = time.thread_time() - started
        return found

    async def _index_text(self, found: dict[str, FoundFile]) -> bool:
        """Return False if a file changed meanwhile."""
        if found == self._indexed:
            return True
        stored = await self._database.read(knowledge.file_states, self._name)
        await remove_files(self._database, self._name, [source for source in stored if source not in found])
        indexed: dict[str, FoundFile] = {}
        for source, file in found.items():
            state = stored.get(source)
            is_known = self._stamp(file) == (state and state.stamp) or file == (self._indexed or {}).get(source)
            with suppress(FileChanged):
                if not (is_known and state and state.digest):
                    await self._index_file(source, file, state)
                indexed[source] = file
        self._indexed, self._embedded_up_to = indexed, 0
        return indexed == found

    async def _index_file(self, source: str, file: FoundFile, before: FileState | None) -> None:
        if (read := await asyncio.to_thread(self._read, source, file, before and before.digest)) is None:
            return
        state, chunks = read
        if note := state.reason or state.warning:
            logger.warning("%s of the base %s%s: %s", source, self._name, " is left out" * bool(state.reason), note)
        stored = await self._database.read(knowledge.chunk_digests, self._name, source) if before else set[str]()
        added = _batches([chunk for digest, chunk in chunks.items() if digest not in stored])
        removed = _batches(list(stored - chunks.keys()))
        writes = list(zip_longest(added, removed, fillvalue=())) or [((), ())]
        for number, (new, old) in enumerate(writes, 1):
            reached = state if number == len(writes) else FileState()
            await self._database.write(knowledge.update_file, self._name, source, new, old, reached)

    def _read(self, source: str, file: FoundFile, known: str | None) -> tuple[FileState, dict[str, Chunk]] | None:
        """The file's new state, and its chunks by digest. None if it still has the `known` digest."""
        language, digest = self._config.language, None
        try:
            data, content = self._folders.load(file)
            if (digest := stable_id(FORMAT, language, content)) == known:
                return None
            document = read_document(file.suffix, data)
            pages = [(number, self._redact(text)) for number, text in document.pages]
            chunks = {chunk.digest: chunk for chunk in chunks_of(PurePosixPath(source).stem, pages, language)}
        except UnreadableDocument as error:
            stamp = self._stamp(file) if digest or file.problem else None  # a restart tries to open it again
            return FileState(stamp, digest or stable_id(str(error)), reason=str(error)), {}
        return FileState(self._stamp(file), digest, len(chunks), warning=document.warning), chunks

    def _stamp(self, file: FoundFile) -> str:
        return stable_id(FORMAT, self._config.language, file.stamp, file.problem)

    async def _embed(self) -> bool:
        """Embed for a while. Return whether every chunk has its vector."""
        deadline = time.monotonic() + _EMBEDDING_SLICE
        while self._vectors and (last := await self._vectors.embed_next(self._embedded_up_to)):
            self._embedded_up_to = last
            if time.monotonic() > deadline:
                return False
        return True

    def _report(self, error: Exception) -> None:
        is_expected = isinstance(error, AgentPoolError)
        message = str(error) if is_expected else "Indexing failed. The server's log has the details."
        if message != self.error:
            logger.warning("Cannot index the base %s: %s", self._name, message, exc_info=not is_expected)
        self.error = message


async def remove_files(database: Database, base: str, sources: list[str]) -> None:
    for source in sources:
        while not await database.write(knowledge.remove_file, base, source):
            pass


def _batches(items: list[T]) -> list[list[T]]:
    return [items[start : start + CHUNKS_PER_WRITE] for start in range(0, len(items), CHUNKS_PER_WRITE)]
