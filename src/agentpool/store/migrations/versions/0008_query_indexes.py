"""Indexes for lists and statistics, and the full-text index of sessions, which a running pool fills by itself.

From this revision on, a batch of events may hold a `DeltaSeries`.
"""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

_NUMBER = sa.BigInteger().with_variant(sa.Integer, "sqlite")
_TOP_LEVEL = sa.text("parent_id IS NULL")
_NOT_INDEXED = sa.text("is_indexed = FALSE")


def upgrade() -> None:
    _index_runs()
    op.drop_index("sessions_recent", "sessions")
    recent = ["updated_at", "id", "node", "cwd"]
    op.create_index("sessions_recent", "sessions", ["workspace", *recent], sqlite_where=_TOP_LEVEL)
    op.create_index("sessions_of_user", "sessions", ["workspace", "user", *recent], sqlite_where=_TOP_LEVEL)
    _add_search_index()


def _index_runs() -> None:
    for name in "workspace", "user":
        op.add_column("runs", sa.Column(name, sa.Text(), nullable=False, server_default=""))
    op.execute(
        'UPDATE runs SET workspace = sessions.workspace, "user" = sessions."user"'
        " FROM sessions WHERE sessions.id = runs.session_id"
    )
    filters = ["status", "origin", "created_at", "ended_at"]
    op.create_index("runs_of_workspace", "runs", ["workspace", "number", *filters])
    op.create_index("runs_of_user", "runs", ["workspace", "user", "number", "node", *filters, "started_at"])
    op.create_index("runs_of_node", "runs", ["workspace", "node", "number", "user", *filters, "started_at"])


def _add_search_index() -> None:
    for table, column in ("messages", "number"), ("sessions", "updated_at"):
        op.add_column(table, sa.Column("is_indexed", sa.Boolean(), nullable=False, server_default=sa.false()))
        op.create_index(f"{table}_to_index", table, [column], sqlite_where=_NOT_INDEXED)
    op.create_table(
        "search_entries",
        sa.Column("number", _NUMBER, primary_key=True),
        sa.Column("session_id", sa.Text(), nullable=False),
        sa.Column("message_number", _NUMBER, sa.ForeignKey("messages.number", ondelete="CASCADE")),
        sa.Column("named_session_id", sa.Text(), sa.ForeignKey("sessions.id", ondelete="CASCADE")),
        sa.Column("terms", sa.Text(), nullable=False),
    )
    op.create_index("search_entries_of_session", "search_entries", ["session_id"])
    for name, column in ("message", "message_number"), ("name", "named_session_id"):
        where = sa.text(f"{column} IS NOT NULL")
        op.create_index(f"search_entries_of_{name}", "search_entries", [column], sqlite_where=where)
    if op.get_bind().dialect.name == "postgresql":
        vector = "array_to_tsvector(string_to_array(btrim(terms), ' '))"
        op.execute(f"CREATE INDEX search_index ON search_entries USING gin ({vector})")
        return
    op.execute(
        "CREATE VIRTUAL TABLE search_index"
        " USING fts5(terms, content=search_entries, content_rowid=number, tokenize=ascii, columnsize=0)"
    )
    op.execute(
        "CREATE TRIGGER search_entry_added AFTER INSERT ON search_entries BEGIN"
        " INSERT INTO search_index (rowid, terms) VALUES (new.number, new.terms); END"
    )
    op.execute(
        "CREATE TRIGGER search_entry_deleted AFTER DELETE ON search_entries BEGIN"
        " INSERT INTO search_index (search_index, rowid, terms) VALUES ('delete', old.number, old.terms); END"
    )
