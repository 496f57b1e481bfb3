"""Labels, pins, webhooks, and what a case's history and retention look results up by."""

import json
import time

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

_BATCH = 2000


def upgrade() -> None:
    for name in ("is_pinned", "is_removed"):
        op.add_column(
            "jobs", sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false())
        )
    op.add_column(
        "series", sa.Column("updated_at", sa.Double(), nullable=False, server_default="0")
    )
    op.execute(sa.text("UPDATE series SET updated_at = :now").bindparams(now=time.time()))
    _name_results()
    _create_tables_of_jobs()
    _create_tables_of_webhooks()


def _name_results() -> None:
    for name in ("program", "target", "case_name"):
        op.add_column("results", sa.Column(name, sa.Text(), nullable=False, server_default=""))
    connection, last = op.get_bind(), ""
    following = sa.text(f"SELECT id, body FROM results WHERE id > :last ORDER BY id LIMIT {_BATCH}")
    naming = sa.text(
        "UPDATE results SET program = :program, target = :target, case_name = :name WHERE id = :id"
    )
    while rows := connection.execute(following, {"last": last}).all():
        connection.execute(naming, [{"id": id, **_names(json.loads(body))} for id, body in rows])
        last = rows[-1].id
    op.create_index("ix_results_program_job_id", "results", ["program", "job_id"])


def _create_tables_of_jobs() -> None:
    op.create_table(
        "job_setups",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("body", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("job_id", name="pk_job_setups"),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_job_setups_job_id"),
    )
    op.create_table(
        "job_labels",
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("job_id", "key", "value")),
        sa.PrimaryKeyConstraint("job_id", "key", name="pk_job_labels"),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_job_labels_job_id"),
    )
    op.create_index("ix_job_labels_key_value", "job_labels", ["key", "value"])


def _create_tables_of_webhooks() -> None:
    op.create_table(
        "webhooks",
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("name", "spec", "secret")),
        sa.Column("given_up", sa.Integer(), nullable=False),
        sa.Column("last_try_at", sa.Double()),
        sa.Column("last_error", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_webhooks"),
    )
    texts = ("id", "webhook", "event", "subject", "detail")
    op.create_table(
        "outbox",
        *(sa.Column(name, sa.Text(), nullable=False) for name in texts),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("body", sa.Text()),
        sa.Column("tries", sa.Integer(), nullable=False),
        sa.Column("due_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_outbox"),
    )
    op.create_index("ix_outbox_webhook_due_at", "outbox", ["webhook", "due_at"])


def _names(result: dict[str, str]) -> dict[str, str]:
    names = {"program": result["program"], "target": result["target"], "name": result["case"] or ""}
    return {key: name.replace("\0", "\ufffd") for key, name in names.items()}
