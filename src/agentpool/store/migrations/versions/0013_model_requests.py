"""What each model request sent and received, and an index of the sessions that have grants."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.create_table(
        "model_requests",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("run_id", sa.Text(), sa.ForeignKey("runs.id", ondelete="CASCADE"), nullable=False),
        sa.Column("body", sa.Text(), nullable=False),
    )
    op.create_index("model_requests_of_run", "model_requests", ["run_id"])
    op.create_table(
        "request_contents",
        sa.Column("scope", sa.Text(), primary_key=True),
        sa.Column("digest", sa.Text(), primary_key=True),
        sa.Column("session_id", sa.Text(), sa.ForeignKey("sessions.id", ondelete="CASCADE")),
        sa.Column("body", sa.Text(), nullable=False),
    )
    op.create_index("request_contents_of_session", "request_contents", ["session_id"])
    with_grants = sa.text("grants <> '[]'")
    op.create_index(
        "sessions_with_grants", "sessions", ["workspace"], sqlite_where=with_grants, postgresql_where=with_grants
    )
