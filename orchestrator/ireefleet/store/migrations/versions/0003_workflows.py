"""Jobs that run on a workflow's behalf, its conclusion, and how much of a job is unplanned."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("parent", sa.Text()))
    op.add_column("jobs", sa.Column("conclusion", sa.Text()))
    op.add_column("jobs", sa.Column("unplanned", sa.Integer(), nullable=False, server_default="0"))
