"""Columns for replaced messages, and for the messages that are looked up without reading their session."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("messages", sa.Column("replaced_by", sa.Text()))
    op.add_column("messages", sa.Column("kind", sa.Text()))
    # A message's JSON begins with its role, and ends with the id that it summarizes or with null.
    op.execute("""UPDATE messages SET kind = 'summary' WHERE body LIKE '%"summarizes"%"}'""")
    op.execute("""UPDATE messages SET kind = 'imported' WHERE run_id IS NULL AND substr(body, 1, 16) LIKE '%"user"%'""")
    op.create_index("messages_of_run", "messages", ["run_id", "session_id"])
    has_kind = sa.text("kind IS NOT NULL")
    op.create_index(
        "messages_by_kind",
        "messages",
        ["session_id", "kind", "number"],
        sqlite_where=has_kind,
        postgresql_where=has_kind,
    )
