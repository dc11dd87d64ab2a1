"""The index of the knowledge bases: their files, chunks, terms and vectors.

Each write is short, and may be repeated. A file gets its `digest` last, so one without it is indexed again.

Vectors are in a column of pgvector where PostgreSQL has it, and are stored as bytes everywhere else. A *space* names
the vectors that one embedder made for one base. It has only hexadecimal digits.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from sqlalchemy import Connection, RowMapping, TableClause, column, exists, func, select, table, text

from agentpool.ids import stable_id
from agentpool.records import Page
from agentpool.store import locks, processes
from agentpool.store.schema import knowledge_bases as bases
from agentpool.store.schema import knowledge_chunks as chunks
from agentpool.store.schema import knowledge_files as files
from agentpool.store.schema import knowledge_terms as terms
from agentpool.store.schema import knowledge_vectors
from agentpool.store.statements import fetch_page

CHUNKS_PER_WRITE = 64
MAX_RANKED = 8_000
"""The most chunks that the database ranks for one query. This bounds a search's time, however large the base."""

_ADD_TO_TERMS = """
    INSERT INTO knowledge_terms (base, term, chunks)
    SELECT :base, key, CAST(value AS INTEGER) FROM {pairs} WHERE true
    ON CONFLICT (base, term) DO UPDATE SET chunks = knowledge_terms.chunks + excluded.chunks
    RETURNING term, chunks
"""
_JSON_PAIRS = {"sqlite": "json_each(:counts)", "postgresql": "json_each_text(CAST(:counts AS json))"}

MAX_INDEXED_DIMENSIONS = 2000
"""pgvector's limit. Longer vectors are searched without an index."""

PLAIN_VECTORS: TableClause = knowledge_vectors
PGVECTORS = table("knowledge_pgvectors", column("chunk"), column("base"), column("space"), column("vector"))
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


class Chunk(NamedTuple):
    digest: str
    page: int | None
    section: str | None
    text: str
    terms: str
    """In the order of the text, with spaces between them."""


class FileState(NamedTuple):
    """A file's version when it was indexed, and the result. The defaults mean that it is still being indexed."""

    stamp: str | None = None
    """Shows without reading the file that it is unchanged. It differs between machines."""
    digest: str | None = None
    chunks: int = 0
    reason: str | None = None
    warning: str | None = None


@dataclass(frozen=True, slots=True)
class KnowledgeFile:
    """A document. `reason` says why it could not be read, and `warning` why some of its text may be missing."""

    source: str
    status: Literal["indexing", "indexed", "failed"]
    chunks: int
    reason: str | None
    warning: str | None


class TermStatistics(NamedTuple):
    chunks: int
    length: int
    """The number of terms in all chunks."""
    frequencies: dict[str, int]
    """For each term that occurs, the number of chunks with it."""


class StoredChunk(NamedTuple):
    number: int
    base: str
    source: str
    page: int | None
    section: str | None
    text: str
    terms: str


def claim(connection: Connection, base: str, process_id: str) -> bool:
    """Become the one process that indexes the base, unless a living process is."""
    locks.lock(connection, "knowledge", base)
    row = connection.execute(select(bases.c.indexer).where(bases.c.name == base)).first()
    if row is None:
        connection.execute(bases.insert().values(name=base, indexer=process_id, chunks=0, length=0))
    elif row.indexer not in processes.live_ids(connection) - {process_id}:
        connection.execute(bases.update().where(bases.c.name == base).values(indexer=process_id))
    else:
        return False
    return True


def release(connection: Connection, base: str, process_id: str) -> None:
    connection.execute(bases.update().where(bases.c.name == base, bases.c.indexer == process_id).values(indexer=None))


def names(connection: Connection) -> list[str]:
    return list(connection.scalars(select(bases.c.name)))


def file_states(connection: Connection, base: str) -> dict[str, FileState]:
    rows = connection.execute(select(files.c.source, *files.c[FileState._fields]).where(files.c.base == base))
    return {source: FileState(*state) for source, *state in rows}


def chunk_digests(connection: Connection, base: str, source: str) -> set[str]:
    return set(connection.scalars(select(chunks.c.digest).where(chunks.c.file_id == stable_id(base, source))))


def update_file(
    connection: Connection, base: str, source: str, added: Sequence[Chunk], removed: Sequence[str], state: FileState
) -> None:
    """Add chunks to a file, remove those with the `removed` digests, and set its state."""
    locks.lock(connection, "knowledge", base)
    file_id, new = stable_id(base, source), {chunk.digest: chunk for chunk in added}
    if connection.execute(files.update().where(files.c.id == file_id), state._asdict()).rowcount:
        stored = select(chunks.c.digest).where(chunks.c.file_id == file_id, chunks.c.digest.in_(new))
        for digest in connection.scalars(stored).all():  # from a process that was wrongly taken for dead
            del new[digest]
    else:
        connection.execute(files.insert(), {"id": file_id, "base": base, "source": source, **state._asdict()})
    if new:
        connection.execute(chunks.insert(), [{"base": base, "file_id": file_id, **c._asdict()} for c in new.values()])
        _update_statistics(connection, base, [chunk.terms for chunk in new.values()], 1)
    if removed:
        deletion = chunks.delete().where(chunks.c.file_id == file_id, chunks.c.digest.in_(removed))
        _update_statistics(connection, base, connection.scalars(deletion.returning(chunks.c.terms)).all(), -1)


def remove_file(connection: Connection, base: str, source: str) -> bool:
    """Remove some of a file's chunks, and with the last of them the file. Return whether it is gone."""
    locks.lock(connection, "knowledge", base)
    file_id = stable_id(base, source)
    some = connection.scalars(select(chunks.c.digest).where(chunks.c.file_id == file_id).limit(CHUNKS_PER_WRITE)).all()
    update_file(connection, base, source, (), some, FileState())
    if is_empty := len(some) < CHUNKS_PER_WRITE:
        connection.execute(files.delete().where(files.c.id == file_id))
    return is_empty


def remove_base(connection: Connection, base: str) -> None:
    """Remove a base that has no files left."""
    connection.execute(bases.delete().where(bases.c.name == base, bases.c.chunks == 0))


def list_files(connection: Connection, base: str, *, after: str | None, limit: int) -> Page[KnowledgeFile]:
    query = select(*files.c["source", "digest", "chunks", "reason", "warning"]).where(files.c.base == base)
    return fetch_page(connection, query, files.c.number, _file_from_row, after=after, limit=limit)


def failed_files(connection: Connection, base: str) -> list[KnowledgeFile]:
    query = select(files).where(files.c.base == base, files.c.reason.is_not(None))
    return [_file_from_row(row) for row in connection.execute(query.order_by(files.c.source)).mappings()]


def count_files(connection: Connection, base: str) -> int:
    """The files that are indexed or have failed."""
    return connection.scalar(select(func.count(files.c.digest)).where(files.c.base == base)) or 0


def statistics(connection: Connection, base: str, wanted: Collection[str] = ()) -> TermStatistics:
    totals = connection.execute(select(bases.c.chunks, bases.c.length).where(bases.c.name == base)).first()
    count, length = totals or (0, 0)
    rows = connection.execute(
        select(terms.c.term, terms.c.chunks).where(terms.c.base == base, terms.c.term.in_(wanted))
    )
    return TermStatistics(count, length, dict(rows.all()))


def candidates(
    connection: Connection, base: str, required: Sequence[Sequence[str]], weights: Mapping[str, float], limit: int
) -> list[int]:
    """The numbers of the chunks that match best, among those with a term from each of the `required` groups.

    The ranking is rough, and differs between the databases. `weights` has every term that counts in it.
    """
    values: dict[str, object] = {"base": base, "limit": limit, "ranked": MAX_RANKED}
    if connection.dialect.name == "sqlite":
        # FTS5 ranks by the terms in the query, so the others join it in a group that always holds.
        groups = required if set(weights) == {t for group in required for t in group} else [*required, list(weights)]
        values["query"] = " AND ".join("(" + " OR ".join(f'"{term}"' for term in group) + ")" for group in groups)
        matches = """
            SELECT c.number, -bm25(knowledge_index) AS score
            FROM knowledge_index CROSS JOIN knowledge_chunks AS c INDEXED BY knowledge_chunks_of_base
            WHERE knowledge_index MATCH :query AND c.base = :base AND c.number = knowledge_index.rowid LIMIT :ranked
        """
    else:
        parsed = {term: f"plainto_tsquery('simple', :term{index})" for index, term in enumerate(weights)}
        values |= {f"term{index}": term for index, term in enumerate(weights)}
        query = " && ".join("(" + " || ".join(parsed[term] for term in group) + ")" for group in required)
        # `ts_rank` knows nothing of how rare a term is.
        score = " + ".join(f"{weight:f} * ts_rank(lexemes, (SELECT {parsed[t]}))" for t, weight in weights.items())
        matches = f"""
            SELECT number, {score} AS score FROM knowledge_chunks
            WHERE lexemes @@ (SELECT {query}) AND base = :base LIMIT :ranked
        """
    ranking = f"SELECT number FROM ({matches}) AS matches ORDER BY score DESC, number LIMIT :limit"
    return list(connection.scalars(text(ranking), values))


def load_chunks(connection: Connection, numbers: Collection[int]) -> list[StoredChunk]:
    columns = chunks.c.number, chunks.c.base, files.c.source, *chunks.c["page", "section", "text", "terms"]
    rows = connection.execute(select(*columns).join(files).where(chunks.c.number.in_(numbers)))
    return [StoredChunk(*row) for row in rows]


def _update_statistics(connection: Connection, base: str, texts: Sequence[str], sign: int) -> None:
    """Add chunks with these terms to the base's statistics, or with the sign -1 take them out."""
    if not texts:
        return
    split = [each.split(" ") for each in texts]
    totals = {"chunks": bases.c.chunks + sign * len(split), "length": bases.c.length + sign * sum(map(len, split))}
    connection.execute(bases.update().where(bases.c.name == base).values(totals))
    counts = Counter(term for each in split for term in set(each))
    values = {"base": base, "counts": json.dumps({term: sign * n for term, n in counts.items()}, ensure_ascii=False)}
    changed = connection.execute(text(_ADD_TO_TERMS.format(pairs=_JSON_PAIRS[connection.dialect.name])), values)
    if unused := [{"base": base, "term": term} for term, frequency in changed.all() if not frequency]:
        connection.execute(text("DELETE FROM knowledge_terms WHERE base = :base AND term = :term"), unused)


def _file_from_row(row: RowMapping) -> KnowledgeFile:
    status = "indexing" if row["digest"] is None else "failed" if row["reason"] else "indexed"
    return KnowledgeFile(row["source"], status, row["chunks"], row["reason"], row["warning"])


def choose_vector_table(connection: Connection) -> TableClause:
    """`PGVECTORS` if the extension is there or this user may create it, and else `PLAIN_VECTORS`."""
    if connection.dialect.name != "postgresql":
        return PLAIN_VECTORS
    locks.lock(connection, "pgvector")
    is_set_up = text("SELECT to_regclass('knowledge_pgvectors') IS NOT NULL")
    is_available = text("SELECT count(*) FROM pg_available_extensions WHERE name = 'vector'")
    if not connection.scalar(is_set_up) and connection.scalar(is_available):
        connection.execute(text(_SET_UP_PGVECTOR))
    return PGVECTORS if connection.scalar(is_set_up) else PLAIN_VECTORS


def count_vectors(connection: Connection, vectors: TableClause, space: str) -> int:
    return connection.scalar(select(func.count()).where(vectors.c.space == space)) or 0


def texts_to_embed(connection: Connection, vectors: TableClause, base: str, space: str, after: int) -> dict[int, str]:
    """The next chunks that have no vector: the text to embed, by the chunk's number."""
    has_vector = exists().where(vectors.c.chunk == chunks.c.number, vectors.c.space == space)
    query = select(chunks.c.number, chunks.c.section, chunks.c.text).where(
        chunks.c.base == base, chunks.c.number > after
    )
    rows = connection.execute(query.where(~has_vector).order_by(chunks.c.number).limit(CHUNKS_PER_WRITE // 2))
    return {number: f"{section}\n{body}" if section else body for number, section, body in rows}


def add_plain_vectors(connection: Connection, base: str, space: str, new: Mapping[int, bytes]) -> None:
    if rows := _vector_rows(connection, PLAIN_VECTORS, base, space, new):
        connection.execute(PLAIN_VECTORS.insert(), rows)


def load_plain_vectors(connection: Connection, space: str, after: int) -> tuple[int, list[tuple[int, int, bytes]]]:
    """The number of vectors, and those that were added after a row: their own numbers, their chunks and bytes."""
    query = select(PLAIN_VECTORS.c.number, PLAIN_VECTORS.c.chunk, PLAIN_VECTORS.c.vector).where(
        PLAIN_VECTORS.c.space == space, PLAIN_VECTORS.c.number > after
    )
    rows = connection.execute(query.order_by(PLAIN_VECTORS.c.number))
    return count_vectors(connection, PLAIN_VECTORS, space), [(number, chunk, vector) for number, chunk, vector in rows]


def add_to_pgvector(connection: Connection, base: str, space: str, new: Mapping[int, Sequence[float]]) -> None:
    dimensions, index = len(next(iter(new.values()))), f"knowledge_pgvectors_{space}"
    rows = _vector_rows(connection, PGVECTORS, base, space, {chunk: str(list(v)) for chunk, v in new.items()})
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


def remove_stale_vectors(connection: Connection, vectors: TableClause, base: str, space: str) -> bool:
    """Remove some of the base's vectors that are from earlier embedders. Return whether there were any."""
    stale = vectors.c.base == base, vectors.c.space != space
    some = select(vectors.c.chunk).where(*stale).limit(10 * CHUNKS_PER_WRITE)
    return bool(connection.execute(vectors.delete().where(*stale, vectors.c.chunk.in_(some))).rowcount)


def _vector_rows(
    connection: Connection, vectors: TableClause, base: str, space: str, new: Mapping[int, object]
) -> list[dict[str, object]]:
    """The rows for those of the chunks that still exist and still have no vector."""
    locks.lock(connection, "knowledge", base)
    has_vector = exists().where(vectors.c.chunk == chunks.c.number, vectors.c.space == space)
    numbers = connection.scalars(select(chunks.c.number).where(chunks.c.number.in_(new), ~has_vector))
    return [{"chunk": number, "base": base, "space": space, "vector": new[number]} for number in numbers]
