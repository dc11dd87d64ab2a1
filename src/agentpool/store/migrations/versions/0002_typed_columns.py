"""Columns for what 0001 kept in key strings and equal timestamps."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("interrupts", sa.Column("wait_id", sa.Text()))
    op.execute(
        "UPDATE interrupts SET wait_id = (SELECT peer.id FROM interrupts AS peer"
        " WHERE peer.run_id = interrupts.run_id AND peer.created_at = interrupts.created_at"
        " ORDER BY peer.number LIMIT 1)"
    )
    with op.batch_alter_table("interrupts") as table:
        table.alter_column("wait_id", nullable=False)
