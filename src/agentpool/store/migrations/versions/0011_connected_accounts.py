"""Users' accounts at MCP servers, and their encrypted OAuth records."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.create_table(
        "connected_accounts",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("id", sa.Text(), nullable=False, unique=True),
        sa.Column("workspace", sa.Text(), nullable=False),
        sa.Column("user", sa.Text(), nullable=False),
        sa.Column("server_id", sa.Text(), nullable=False),
        sa.Column("server", sa.Text(), nullable=False),
        sa.Column("code_hash", sa.Text()),
        sa.Column("connected_at", sa.BigInteger()),
        sa.Column("expires_at", sa.BigInteger()),
    )
    op.create_index("connected_accounts_of_user", "connected_accounts", ["workspace", "user", "server_id"])
    op.create_index("connected_accounts_by_expiry", "connected_accounts", ["expires_at"])
    op.create_table(
        "oauth_records",
        sa.Column("account", sa.Text(), sa.ForeignKey("connected_accounts.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("key", sa.Text(), primary_key=True),
        sa.Column("value", sa.LargeBinary(), nullable=False),
        sa.Column("expires_at", sa.BigInteger()),
    )
