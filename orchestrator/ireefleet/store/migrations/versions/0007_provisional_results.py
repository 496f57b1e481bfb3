"""The verdicts of cases that have yet to be timed or ranked."""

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
