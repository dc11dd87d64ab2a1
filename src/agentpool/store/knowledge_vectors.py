"""The vectors of chunks: in a column of pgvector where PostgreSQL has it, and as bytes everywhere else.

A *space* names the vectors that one embedder made for one base. It has only hexadecimal digits.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from sqlalchemy import Connection, TableClause, column, exists, func, select, table, text

from agentpool.store import locks
from agentpool.store.knowledge import CHUNKS_PER_WRITE
from agentpool.store.schema import knowledge_chunks as chunks
from agentpool.store.schema import knowledge_vectors

MAX_INDEXED_DIMENSIONS = 2000
"""pgvector's limit. Longer vectors are searched without an index."""

PLAIN: TableClause = knowledge_vectors
PGVECTOR = table("knowledge_pgvectors", column("chunk"), column("base"), column("space"), column("vector"))
"""Not part of the schema, since it exists only beside the extension."""

_SET_UP_PGVECTOR = """
    DO $$ BEGIN
        CREATE EXTENSION IF NOT EXISTS vector;
        CREATE TABLE knowledge_pgvectors (
            chunk bigint REFERENCES knowledge_chunks (number) ON DELETE CASCADE,
            base text NOT NULL, space text, vector vector NOT NULL, PRIMARY KEY (chunk, space)
        );
    EXCEPTION WHEN insufficient_privilege OR undefined_object THEN NULL;
    END $$
"""


def choose_table(connection: Connection) -> TableClause:
    """`PGVECTOR` if the extension is there or this user may create it, and else `PLAIN`."""
    if connection.dialect.name != "postgresql":
        return PLAIN
    locks.lock(connection, "pgvector")
    is_set_up = text("SELECT to_regclass('knowledge_pgvectors') IS NOT NULL")
    is_available = text("SELECT count(*) FROM pg_available_extensions WHERE name = 'vector'")
    if not connection.scalar(is_set_up) and connection.scalar(is_available):
        connection.execute(text(_SET_UP_PGVECTOR))
    return PGVECTOR if connection.scalar(is_set_up) else PLAIN


def count(connection: Connection, vectors: TableClause, space: str) -> int:
    return connection.scalar(select(func.count()).where(vectors.c.space == space)) or 0


def missing(connection: Connection, vectors: TableClause, base: str, space: str, after: int) -> dict[int, str]:
    """The next chunks that have no vector: the text to embed, by the chunk's number."""
    has_vector = exists().where(vectors.c.chunk == chunks.c.number, vectors.c.space == space)
    query = select(chunks.c.number, chunks.c.section, chunks.c.text).where(
        chunks.c.base == base, chunks.c.number > after
    )
    rows = connection.execute(query.where(~has_vector).order_by(chunks.c.number).limit(CHUNKS_PER_WRITE // 2))
    return {number: f"{section}\n{body}" if section else body for number, section, body in rows}


def add_plain(connection: Connection, base: str, space: str, new: Mapping[int, bytes]) -> None:
    if rows := _rows_to_add(connection, PLAIN, base, space, new):
        connection.execute(PLAIN.insert(), rows)


def load_plain(connection: Connection, space: str, after: int) -> tuple[int, list[tuple[int, int, bytes]]]:
    """The number of vectors, and those that were added after a row: their own numbers, their chunks and bytes."""
    query = select(PLAIN.c.number, PLAIN.c.chunk, PLAIN.c.vector).where(PLAIN.c.space == space, PLAIN.c.number > after)
    rows = connection.execute(query.order_by(PLAIN.c.number))
    return count(connection, PLAIN, space), [(number, chunk, vector) for number, chunk, vector in rows]


def add_to_pgvector(connection: Connection, base: str, space: str, new: Mapping[int, Sequence[float]]) -> None:
    dimensions, index = len(next(iter(new.values()))), f"knowledge_pgvectors_{space}"
    rows = _rows_to_add(connection, PGVECTOR, base, space, {chunk: str(list(v)) for chunk, v in new.items()})
    if dimensions <= MAX_INDEXED_DIMENSIONS and connection.scalar(select(func.to_regclass(index))) is None:
        hnsw = f"USING hnsw ((vector::vector({dimensions})) vector_cosine_ops) WHERE space = '{space}'"
        connection.execute(text(f"CREATE INDEX {index} ON knowledge_pgvectors {hnsw}"))
    if rows:
        insertion = "INSERT INTO knowledge_pgvectors VALUES (:chunk, :base, :space, CAST(:vector AS vector))"
        connection.execute(text(insertion), rows)


def nearest_in_pgvector(connection: Connection, space: str, vector: Sequence[float], limit: int) -> dict[int, float]:
    """The cosine similarity of the nearest chunks, by their numbers. Each space has an index of its own."""
    connection.execute(select(func.set_config("hnsw.ef_search", str(2 * limit), True)))
    distance = f"vector::vector({len(vector)}) <=> CAST(:vector AS vector)"
    query = f"SELECT chunk, {distance} FROM knowledge_pgvectors WHERE space = '{space}' ORDER BY 2 LIMIT :limit"
    rows = connection.execute(text(query), {"vector": str(list(vector)), "limit": limit})
    return {chunk: 1 - distance for chunk, distance in rows}


def remove_others(connection: Connection, vectors: TableClause, base: str, space: str) -> bool:
    """Remove some of the base's vectors that are from earlier embedders. Return whether there were any."""
    stale = vectors.c.base == base, vectors.c.space != space
    some = select(vectors.c.chunk).where(*stale).limit(10 * CHUNKS_PER_WRITE)
    return bool(connection.execute(vectors.delete().where(*stale, vectors.c.chunk.in_(some))).rowcount)


def _rows_to_add(
    connection: Connection, vectors: TableClause, base: str, space: str, new: Mapping[int, object]
) -> list[dict[str, object]]:
    """The rows for those of the chunks that still exist and still have no vector."""
    locks.lock(connection, "knowledge", base)
    has_vector = exists().where(vectors.c.chunk == chunks.c.number, vectors.c.space == space)
    numbers = connection.scalars(select(chunks.c.number).where(chunks.c.number.in_(new), ~has_vector))
    return [{"chunk": number, "base": base, "space": space, "vector": new[number]} for number in numbers]
