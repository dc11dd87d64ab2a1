"""What an approver sees of an approval, the grant that it offers, and when it closed."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    for name in ("parameters", "requested_by", "reason", "rule", "grant"):
        op.add_column("interrupts", sa.Column(name, sa.Text()))
    op.add_column("interrupts", sa.Column("answered_at", sa.BigInteger()))
    op.create_index("interrupts_of_session", "interrupts", ["session_id"])
    op.execute(
        'UPDATE interrupts SET requested_by = (SELECT "user" FROM sessions WHERE sessions.id = interrupts.session_id),'
        " \"grant\" = CASE WHEN kind = 'approval' THEN node || ':' || tool || COALESCE('@' || approver_role, '') END"
    )
