"""Browsers' sessions, what a job leaves out, and the time between its rounds."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("scope", sa.Text(), nullable=False, server_default=""))
    op.add_column(
        "jobs", sa.Column("idle_seconds", sa.Double(), nullable=False, server_default="0")
    )
    op.create_table(
        "sessions",
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("hash", "name", "seal")),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("hash", name="pk_sessions"),
    )
