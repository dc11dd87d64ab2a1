"""The stored events and unfinished replies of chat apps."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.create_table(
        "channel_tasks",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("id", sa.Text(), nullable=False, unique=True),
        sa.Column("channel", sa.Text(), nullable=False),
        sa.Column("queue", sa.Text()),
        sa.Column("state", sa.Text()),
        sa.Column("workspace", sa.Text()),
        sa.Column("user", sa.Text()),
        sa.Column("run_id", sa.Text(), sa.ForeignKey("runs.id", ondelete="CASCADE")),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("interrupt_id", sa.Text()),
        sa.Column("process_id", sa.Text()),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
    )
    op.create_index("channel_tasks_of_run", "channel_tasks", ["run_id"])
    op.create_index("channel_tasks_ready", "channel_tasks", ["number"], sqlite_where=sa.text("status = 'ready'"))
