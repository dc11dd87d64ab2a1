"""`VectorIndex`: embeds a base's chunks, and finds those nearest to a question. Imported only for an embedder."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic_ai.embeddings import EmbeddingModel
from pydantic_ai.embeddings.result import EmbedInputType
from sqlalchemy import TableClause

from agentpool.decoding import well_formed
from agentpool.errors import Unavailable
from agentpool.ids import stable_id
from agentpool.models.failures import describe_failure
from agentpool.store import knowledge
from agentpool.store.database import Database

_TIMEOUTS: dict[EmbedInputType, float] = {"query": 10, "document": 300}
_FLOAT = np.dtype("<f4")

Matrix = NDArray[np.float32]


class EmbedderFailed(Unavailable):
    """The embedder gave no vectors, or a budget did not allow the request."""


class VectorIndex:
    """The vectors of one base. Without pgvector, they are kept in memory from the first search on."""

    def __init__(
        self, database: Database, base: str, embedder: EmbeddingModel, identifier: str, redact: Callable[[str], str]
    ) -> None:
        self.identifier = identifier
        self._database = database
        self._base = base
        self._embedder = embedder
        self._redact = redact
        self._space = stable_id(base, identifier)
        self._chosen_table: TableClause | None = None
        self._loading = asyncio.Lock()
        self._chunks: list[int] = []
        self._matrix: Matrix = np.empty((0, 0), _FLOAT)
        self._last_row = 0

    async def count(self) -> int:
        return await self._database.read(knowledge.count_vectors, await self._table(), self._space)

    async def embed_next(self, after: int) -> int | None:
        """Embed some chunks that have no vector, and return the number of the last. None if none is left."""
        table, base, space = await self._table(), self._base, self._space
        if not (texts := await self._database.read(knowledge.texts_to_embed, table, base, space, after)):
            while await self._database.write(knowledge.remove_stale_vectors, table, base, space):
                pass
            return None
        vectors = dict(zip(texts, await self._embed(list(texts.values()), "document"), strict=True))
        if table is knowledge.PGVECTORS:
            as_lists = {chunk: vector.tolist() for chunk, vector in vectors.items()}
            await self._database.write(knowledge.add_to_pgvector, base, space, as_lists)
        else:
            as_bytes = {chunk: vector.tobytes() for chunk, vector in vectors.items()}
            await self._database.write(knowledge.add_plain_vectors, base, space, as_bytes)
        return max(texts)

    async def nearest(self, question: str, limit: int) -> dict[int, float]:
        """The cosine similarity of the nearest chunks, by their numbers. Raises `EmbedderFailed`."""
        (vector,) = await self._embed([well_formed(question)], "query")
        if await self._table() is knowledge.PGVECTORS:
            return await self._database.read(knowledge.nearest_in_pgvector, self._space, vector.tolist(), limit)
        async with self._loading:
            await self._catch_up()
            chunks, matrix = self._chunks, self._matrix
        if not chunks:
            return {}
        if len(vector) != matrix.shape[1]:
            raise EmbedderFailed(f"The embedder {self.identifier} now gives vectors of another length.")

        def rank() -> dict[int, float]:
            scores = matrix @ vector
            return {chunks[row]: float(scores[row]) for row in np.argsort(-scores)[:limit]}

        return await asyncio.to_thread(rank)

    async def _table(self) -> TableClause:
        if self._chosen_table is not None:
            return self._chosen_table
        table = await self._database.write(knowledge.choose_vector_table)
        self._chosen_table = table
        return table

    async def _embed(self, texts: Sequence[str], purpose: EmbedInputType) -> Matrix:
        """A vector of length 1 for each text."""
        try:
            async with asyncio.timeout(_TIMEOUTS[purpose]):
                result = await self._embedder.embed(texts, input_type=purpose)
            matrix = np.array(result.embeddings, _FLOAT)
            lengths = np.linalg.norm(matrix, axis=1, keepdims=True)
            if len(matrix) != len(texts) or not (np.isfinite(lengths).all() and lengths.all()):
                raise ValueError("it did not give a vector for each text")
        except Exception as error:  # a provider's SDK or a local model may raise anything
            reason = failure.message if (failure := describe_failure(error)) else str(error) or type(error).__name__
            raise EmbedderFailed(f"The embedder {self.identifier} failed: {self._redact(reason)}") from error
        return matrix / lengths

    async def _catch_up(self) -> None:
        """Load the vectors that were added, or all of them if some were deleted."""
        count, rows = await self._database.read(knowledge.load_plain_vectors, self._space, self._last_row)
        if count != len(self._chunks) + len(rows):
            self._chunks, self._last_row = [], 0
            _, rows = await self._database.read(knowledge.load_plain_vectors, self._space, 0)
        if rows:
            self._matrix = await asyncio.to_thread(self._extended, [vector for _, _, vector in rows])
            self._chunks, self._last_row = [*self._chunks, *(chunk for _, chunk, _ in rows)], rows[-1][0]

    def _extended(self, vectors: list[bytes]) -> Matrix:
        added = np.frombuffer(b"".join(vectors), _FLOAT).reshape(len(vectors), -1)
        return np.concatenate([self._matrix, added]) if self._chunks else added
