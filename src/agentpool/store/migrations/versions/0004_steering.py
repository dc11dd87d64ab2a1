"""Steering messages, and runs that pass a waiting run of their session."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "steering",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("run_id", sa.Text(), sa.ForeignKey("runs.id", ondelete="CASCADE"), nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("key", sa.Text()),
        sa.Column("message", sa.Text()),
        sa.Column("needs_hooks", sa.Boolean(), nullable=False),
    )
    op.create_index("steering_of_run", "steering", ["run_id"])
    op.add_column("sessions", sa.Column("unseen_runs", sa.Text(), nullable=False, server_default="[]"))
    op.drop_index("runs_one_active", "runs")
    op.create_index("runs_one_running", "runs", ["session_id"], unique=True, sqlite_where=sa.text("status = 'running'"))
