"""Verdicts that wait for a time or a rank, and what tells `gc` which jobs are still wanted."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.create_table(
        "provisional_results",
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("job_id", "position", "body")),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_provisional_results_job_id"),
        sa.PrimaryKeyConstraint("job_id", "position", name="pk_provisional_results"),
    )
    op.create_table(
        "job_holds",
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("holder", "submitter")),
        sa.Column("job_id", sa.Text()),
        *(sa.Column(name, sa.Double(), nullable=False) for name in ("since", "until")),
        sa.PrimaryKeyConstraint("holder", "submitter", name="pk_job_holds"),
    )
    op.create_table(
        "baseline_searches",
        sa.Column("filter", sa.Text(), nullable=False),
        sa.Column("used_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("filter", name="pk_baseline_searches"),
    )
