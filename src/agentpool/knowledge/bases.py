"""`KnowledgeBases`: the bases of one manifest, with their indexers, their state and the search in them."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple

from pydantic_ai.providers import Provider

from agentpool.environment.folders import server_files
from agentpool.errors import InvalidRequest, ManifestError, ManifestProblem, NotFound, Unavailable
from agentpool.knowledge import ranking
from agentpool.knowledge.embedders import build_embedder
from agentpool.knowledge.files import DocumentFolders
from agentpool.knowledge.indexer import KnowledgeIndexer, remove_files
from agentpool.manifest import Manifest, redact
from agentpool.manifest.knowledge import EmbedderConfig
from agentpool.messages import Passage
from agentpool.models.providers import ModelSetupError
from agentpool.records import Page
from agentpool.requests import Caller
from agentpool.search_terms import question_terms
from agentpool.spend.meter import UsageMeter
from agentpool.spend.reservations import BudgetReservations
from agentpool.store import knowledge
from agentpool.store.database import Database
from agentpool.store.knowledge import KnowledgeFile, StoredChunk

if TYPE_CHECKING:
    from agentpool.knowledge.vectors import VectorIndex

logger = logging.getLogger(__name__)

MAX_QUESTION_LENGTH = 2000
STARTUP_WAIT = 10
"""For this many seconds after the start, a search waits for the first indexing."""


@dataclass(frozen=True, slots=True, kw_only=True)
class KnowledgeBaseState:
    """How far a knowledge base has been indexed."""

    name: str
    description: str | None
    status: Literal["indexing", "ready"]
    files: int
    """The documents that were found."""
    files_done: int
    """Those of them that are indexed or have failed."""
    chunks: int
    embedder: str | None
    embedded_chunks: int | None
    failures: list[KnowledgeFile]
    """The files that could not be read."""
    error: str | None
    """Why indexing has stalled, such as an embedder that is down. It is tried again."""


class SearchResults(NamedTuple):
    passages: list[Passage]
    caveats: list[str]
    """Why passages may be missing."""


class KnowledgeBases:
    """Indexes and searches a manifest's bases, without checking permissions. An unknown name raises `NotFound`."""

    def __init__(self, manifest: Manifest, database: Database) -> None:
        """Raises `ManifestError` for an embedder that cannot be built."""
        self._indexers: dict[str, KnowledgeIndexer] = {}
        self.names = list(manifest.knowledge)
        self._configs = manifest.knowledge
        self._manifest = manifest
        self._database = database
        self._redact = partial(redact, secrets=manifest.secrets)
        self._vectors: dict[str, VectorIndex] = {}
        self._providers: list[Provider[object]] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._waits_until = 0.0
        problems: list[ManifestProblem] = []
        for name, config in self._configs.items():
            try:
                if config.embedder:
                    self._vectors[name] = self._vector_index(name, config.embedder)
            except ModelSetupError as error:
                problems.append(manifest.problem(("knowledge", name, "embedder"), str(error)))
            folders = DocumentFolders(config, manifest.folder, server_files(manifest, database.path))
            vectors = self._vectors.get(name)
            self._indexers[name] = KnowledgeIndexer(database, name, config, folders, vectors, self._redact)
        if problems:
            raise ManifestError(problems)

    def start_indexing(self, process_id: str, reservations: BudgetReservations) -> None:
        """Index in the background. The process must record heartbeats under this id."""
        self._waits_until = time.monotonic() + STARTUP_WAIT
        with self.meter(reservations).charging():
            self._tasks = [asyncio.create_task(indexer.serve(process_id)) for indexer in self._indexers.values()]

    def meter(self, reservations: BudgetReservations, caller: Caller | None = None) -> UsageMeter:
        """The meter for what embedders do outside a run. Without a caller, the local user pays."""
        local = self._manifest.server.local_user
        payer = caller or Caller(local.user, local.workspace)
        return UsageMeter(reservations, self._manifest.limits, payer, "(knowledge)")

    async def stop_indexing(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def aclose(self) -> None:
        await self.stop_indexing()
        async with AsyncExitStack() as stack:  # leaving a provider closes its HTTP client
            for provider in self._providers:
                await stack.enter_async_context(provider)

    async def index(self, name: str, process_id: str) -> None:
        """Index one base now, in place of `start_indexing`. Raises `Unavailable` if its embedder fails."""
        await self._indexer(name).catch_up(process_id)

    async def remove_unnamed(self) -> list[str]:
        """Delete the index of each base that the manifest no longer has, and return their names."""
        unnamed = [name for name in await self._database.read(knowledge.names) if name not in self._configs]
        for name in unnamed:
            await remove_files(self._database, name, list(await self._database.read(knowledge.file_states, name)))
            await self._database.write(knowledge.remove_base, name)
        return unnamed

    async def state(self, name: str) -> KnowledgeBaseState:
        indexer, vectors, read = self._indexer(name), self._vectors.get(name), self._database.read
        is_ready = indexer.is_ready  # first, so that the counts of a ready base are final
        done = await read(knowledge.count_files, name)
        files = done if indexer.found_files is None else indexer.found_files
        return KnowledgeBaseState(
            name=name,
            description=self._configs[name].description,
            status="ready" if is_ready else "indexing",
            files=files,
            files_done=min(done, files),
            chunks=(await read(knowledge.statistics, name)).chunks,
            embedder=vectors and vectors.identifier,
            embedded_chunks=vectors and await vectors.count(),
            failures=await read(knowledge.failed_files, name),
            error=indexer.error,
        )

    async def files(self, name: str, *, after: str | None, limit: int) -> Page[KnowledgeFile]:
        self._indexer(name)
        return await self._database.read(knowledge.list_files, name, after=after, limit=limit)

    async def search(self, names: Sequence[str], question: str, limit: int) -> SearchResults:
        """The best passages of these bases. While an embedder fails, its base is searched by words alone."""
        if len(question) > MAX_QUESTION_LENGTH:
            raise InvalidRequest(f"A question may have {MAX_QUESTION_LENGTH:,} characters. Shorten it.")
        indexers = {name: self._indexer(name) for name in names}
        for indexer in indexers.values():
            with suppress(TimeoutError):
                async with asyncio.timeout(self._waits_until - time.monotonic()):
                    await indexer.searchable.wait()
        caveats = [f"{name} is still being indexed." for name, indexer in indexers.items() if not indexer.is_ready]
        questions = {name: question_terms(question, self._configs[name].language) for name in names}
        if not any(questions.values()):
            return SearchResults([], caveats)
        by_words = await self._database.read(ranking.rank_by_words, questions)
        by_embedder: dict[str, dict[StoredChunk, float]] = {}  # only one embedder's similarities can be compared
        embedded: list[str] = []
        for name in indexers.keys() & self._vectors.keys():
            try:
                nearest = await self._nearest(self._vectors[name], question)
            except Unavailable as error:
                logger.warning("The base %s is searched by words alone: %s", name, error)
                caveats.append(f"{name} was searched by words alone, as its embedder failed.")
            else:
                by_embedder.setdefault(self._vectors[name].identifier, {}).update(nearest)
                embedded.append(name)
        best = ranking.merge([by_words, *by_embedder.values()], embedded)[:limit]
        # Redacted again, since a secret may be newer than the index.
        passages = [
            Passage(self._redact(c.text), c.source, c.page, round(score, 6), c.section, c.base) for c, score in best
        ]
        return SearchResults(passages, caveats)

    async def _nearest(self, vectors: VectorIndex, question: str) -> dict[StoredChunk, float]:
        scores = await vectors.nearest(question, ranking.CANDIDATES)
        return {chunk: scores[chunk.number] for chunk in await self._database.read(knowledge.load_chunks, list(scores))}

    def _indexer(self, name: str) -> KnowledgeIndexer:
        if name not in self._indexers:
            raise NotFound(f"There is no knowledge base {name!r}. Available: {', '.join(self._indexers) or 'none'}.")
        return self._indexers[name]

    def _vector_index(self, name: str, config: EmbedderConfig) -> VectorIndex:
        embedder, provider = build_embedder(config)
        from agentpool.knowledge.vectors import VectorIndex  # needs the extra that `build_embedder` has checked

        if provider:
            self._providers.append(provider)
        return VectorIndex(self._database, name, embedder, config.identifier, self._redact)
