"""Tables for knowledge bases, with their full-text index, and for users' memories."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

_FULL_TEXT_INDEX = {
    "sqlite": [
        "CREATE VIRTUAL TABLE knowledge_index"
        " USING fts5(terms, content=knowledge_chunks, content_rowid=number, tokenize=ascii)",
        "CREATE TRIGGER knowledge_index_insert AFTER INSERT ON knowledge_chunks BEGIN"
        " INSERT INTO knowledge_index (rowid, terms) VALUES (new.number, new.terms); END",
        "CREATE TRIGGER knowledge_index_delete AFTER DELETE ON knowledge_chunks BEGIN"
        " INSERT INTO knowledge_index (knowledge_index, rowid, terms) VALUES ('delete', old.number, old.terms); END",
    ],
    "postgresql": [
        "ALTER TABLE knowledge_chunks"
        " ADD lexemes tsvector GENERATED ALWAYS AS (to_tsvector('simple', terms)) STORED,"
        " ALTER lexemes SET STORAGE MAIN",
        "CREATE INDEX knowledge_index ON knowledge_chunks USING gin (lexemes)",
    ],
}


def upgrade() -> None:
    op.create_table(
        "memories",
        _number(),
        sa.Column("id", sa.Text(), nullable=False, unique=True),
        *_required_text("workspace", "user", "text"),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Index("memories_of_user", "workspace", "user", "number"),
    )
    op.create_table(
        "knowledge_bases",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("indexer", sa.Text()),
        sa.Column("chunks", sa.BigInteger(), nullable=False),
        sa.Column("length", sa.BigInteger(), nullable=False),
    )
    op.create_table(
        "knowledge_files",
        _number(),
        sa.Column("id", sa.Text(), nullable=False, unique=True),
        *_required_text("base", "source"),
        *(sa.Column(name, sa.Text()) for name in ("stamp", "digest", "reason", "warning")),
        sa.Column("chunks", sa.Integer(), nullable=False),
        sa.Index("knowledge_files_of_base", "base", "number"),
    )
    op.create_table(
        "knowledge_chunks",
        _number(),
        *_required_text("base", "digest"),
        sa.Column("file_id", sa.Text(), sa.ForeignKey("knowledge_files.id", ondelete="CASCADE"), nullable=False),
        sa.Column("page", sa.Integer()),
        sa.Column("section", sa.Text()),
        *_required_text("text", "terms"),
        sa.Index("knowledge_chunks_of_file", "file_id", "digest", unique=True),
        sa.Index("knowledge_chunks_of_base", "base", "number"),
        sqlite_autoincrement=True,
    )
    for statement in _FULL_TEXT_INDEX[op.get_bind().dialect.name]:
        op.execute(statement)
    op.create_table(
        "knowledge_terms",
        sa.Column("base", sa.Text(), primary_key=True),
        sa.Column("term", sa.Text(), primary_key=True),
        sa.Column("chunks", sa.Integer(), nullable=False),
    )
    op.create_table(
        "knowledge_vectors",
        _number(),
        sa.Column(
            "chunk", sa.BigInteger(), sa.ForeignKey("knowledge_chunks.number", ondelete="CASCADE"), nullable=False
        ),
        *_required_text("base", "space"),
        sa.Column("vector", sa.LargeBinary(), nullable=False),
        sa.Index("knowledge_vectors_of_chunk", "chunk", "space", unique=True),
        sa.Index("knowledge_vectors_in_space", "space", "number"),
        sqlite_autoincrement=True,
    )


def _number() -> sa.Column[int]:
    return sa.Column("number", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True)


def _required_text(*names: str) -> list[sa.Column[str]]:
    return [sa.Column(name, sa.Text(), nullable=False) for name in names]
