"""API keys that are made at run time, and the audit log."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "api_keys",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("id", sa.Text(), nullable=False, unique=True),
        sa.Column("digest", sa.Text(), nullable=False, unique=True),
        sa.Column("workspace", sa.Text(), nullable=False),
        sa.Column("user", sa.Text(), nullable=False),
        sa.Column("roles", sa.Text(), nullable=False),
        sa.Column("agents", sa.Text()),
        sa.Column("can_approve", sa.Boolean(), nullable=False),
        sa.Column("can_name_end_users", sa.Boolean(), nullable=False),
        sa.Column("budget", sa.Text()),
        sa.Column("maker_budgets", sa.Text(), nullable=False),
        sa.Column("created_by", sa.Text(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", sa.BigInteger()),
        sa.Column("last_used_at", sa.BigInteger()),
        sa.Column("revoked_at", sa.BigInteger()),
    )
    op.create_index("api_keys_of_user", "api_keys", ["workspace", "user"])
    op.create_index("api_keys_revoked", "api_keys", ["revoked_at"], sqlite_where=sa.text("revoked_at IS NOT NULL"))
    op.create_table(
        "audit",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("at", sa.BigInteger(), nullable=False),
        sa.Column("workspace", sa.Text()),
        sa.Column("actor", sa.Text()),
        sa.Column("key_id", sa.Text()),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("target", sa.Text(), nullable=False),
        sa.Column("user", sa.Text()),
        sa.Column("details", sa.Text(), nullable=False),
        sa.Column("content", sa.Text()),
        sa.Column("note", sa.Text()),
    )
    op.create_index("audit_of_user", "audit", ["workspace", "user"])
    op.create_index("audit_of_target", "audit", ["target"])
    op.create_index("audit_by_time", "audit", ["at"])
