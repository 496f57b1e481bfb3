"""Which jobs explain which results, and when a workflow's budget ends."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("deadline", sa.Double()))
    op.create_table(
        "explanations",
        sa.Column("result_id", sa.Text(), nullable=False),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("result_id", "job_id", name="pk_explanations"),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_explanations_job_id"),
    )
