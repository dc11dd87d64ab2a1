"""The index of the knowledge bases: their files, chunks and terms.

Each write is short, and may be repeated. A file gets its `digest` last, so one without it is indexed again.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from sqlalchemy import Connection, RowMapping, func, select, text

from agentpool.ids import stable_id
from agentpool.records import Page
from agentpool.store import locks, processes
from agentpool.store.schema import knowledge_bases as bases
from agentpool.store.schema import knowledge_chunks as chunks
from agentpool.store.schema import knowledge_files as files
from agentpool.store.schema import knowledge_terms as terms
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


class Chunk(NamedTuple):
    digest: str
    page: int | None
    section: str | None
    text: str
    terms: str
    """In the order of the text, with spaces between them."""


class FileState(NamedTuple):
    """What a file was when it was indexed, and what came of it. The defaults stand for a file in progress."""

    stamp: str | None = None
    """Spares reading the file again, but differs between machines."""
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
        _count(connection, base, [chunk.terms for chunk in new.values()], 1)
    if removed:
        deletion = chunks.delete().where(chunks.c.file_id == file_id, chunks.c.digest.in_(removed))
        _count(connection, base, connection.scalars(deletion.returning(chunks.c.terms)).all(), -1)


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


def _count(connection: Connection, base: str, texts: Sequence[str], sign: int) -> None:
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
