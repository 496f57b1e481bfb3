"""Codes on attempts, readiness, holds, notes and counters. Cached failures are forgotten."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_BUCKET = (
    "CASE WHEN {0} <= 0.01 THEN 0 WHEN {0} <= 0.1 THEN 1 WHEN {0} <= 1 THEN 2 WHEN {0} <= 10 THEN 3"
    " WHEN {0} <= 60 THEN 4 WHEN {0} <= 600 THEN 5 ELSE 6 END"
)


def upgrade() -> None:
    _add_columns()
    _add_tables()
    # Format 1 also cached failures that a node's passing trouble had caused.
    op.execute("UPDATE tasks SET shared_key = NULL WHERE has_failed")
    _count_what_is_there()
    _say_whose_the_timings_are()


def _add_columns() -> None:
    for table, name in (
        ("lease", "idle"),
        ("nodes", "trouble"),
        ("timings", "submitter"),
        ("timings", "job_name"),
        ("timings", "source_path"),
        ("timings", "source_digest"),
    ):
        op.add_column(table, sa.Column(name, sa.Text(), nullable=False, server_default=""))
    op.add_column("tokens", sa.Column("max_priority", sa.Integer()))
    op.add_column("jobs", sa.Column("origin", sa.Text()))
    op.add_column("jobs", sa.Column("traceback", sa.Text()))
    op.add_column("attempts", sa.Column("code", sa.Text()))
    op.add_column("attempts", sa.Column("is_counted", sa.Boolean()))


def _add_tables() -> None:
    op.create_table(
        "job_notes",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("position", sa.Text(), nullable=False),
        sa.Column("case", sa.Text()),
        sa.Column("label", sa.Text(), nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sa.Column("task_ids", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name=op.f("fk_job_notes_job_id")),
        sa.PrimaryKeyConstraint("job_id", "position", name=op.f("pk_job_notes")),
    )
    op.create_table(
        "artifact_holds",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("holder", sa.Text(), nullable=False),
        sa.Column("until", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("digest", "holder", name=op.f("pk_artifact_holds")),
    )
    op.create_table(
        "counters",
        sa.Column("metric", sa.Text(), nullable=False),
        sa.Column("step", sa.Text(), nullable=False),
        sa.Column("outcome", sa.Text(), nullable=False),
        sa.Column("bucket", sa.Integer(), nullable=False),
        sa.Column("events", sa.BigInteger(), nullable=False),
        sa.Column("seconds", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("metric", "step", "outcome", "bucket", name=op.f("pk_counters")),
    )


def _count_what_is_there() -> None:
    tried = "attempts a JOIN tasks t ON t.id = a.task_id"
    linked = "job_tasks j JOIN tasks t ON t.id = j.task_id"
    for metric, outcome, seconds, rows in (
        ("attempt", "a.outcome", "a.finished_at - a.started_at", f"{tried} WHERE a.outcome <> ''"),
        ("wait", "''", "a.started_at - t.created_at", f"{tried} WHERE a.number = 1"),
        ("cache_hit", "''", "0", f"{linked} WHERE j.cached"),
    ):
        op.execute(
            f"INSERT INTO counters SELECT '{metric}', step, outcome, bucket, COUNT(*), SUM(seconds)"
            f" FROM (SELECT t.step, {outcome} AS outcome, {_BUCKET.format(seconds)} AS bucket,"
            f" {seconds} AS seconds FROM {rows}) AS each GROUP BY step, outcome, bucket"
        )


def _say_whose_the_timings_are() -> None:
    """Format 1 kept no path, nor whether a name was stated. One that is the program's was not."""
    connection = op.get_bind()
    results_by_job: dict[str, list[tuple[str, str]]] = {}
    for result_id, program, point in connection.execute(
        sa.text("SELECT result_id, program, point FROM timings")
    ):
        results_by_job.setdefault(json.loads(point)["job"], []).append((result_id, program))
    about = sa.text(
        "SELECT name, submitter, body FROM jobs JOIN job_definitions ON job_id = id WHERE id = :id"
    )
    update = sa.text(
        "UPDATE timings SET submitter = :submitter, job_name = :name, source_digest = :digest"
        " WHERE result_id = :id"
    )
    for job_id, timed in results_by_job.items():
        for name, submitter, body in connection.execute(about, {"id": job_id}).all():
            models = {each["name"]: each["model"] for each in json.loads(body)["programs"]}
            for result_id, program in timed:
                model = models[program]
                digest = model["files"].get(model["name"]) or model["files"].get(
                    f"{model['name']}/saved_model.pb", ""
                )
                stated = "" if name == program else name
                row = {"id": result_id, "submitter": submitter, "name": stated, "digest": digest}
                connection.execute(update, row)
