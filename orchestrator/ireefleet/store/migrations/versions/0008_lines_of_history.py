"""Give each job a place in a line of history, which replaces the tables of trends and of times.

Those two tables held nothing that the results do not. Finished jobs keep the trends that they have.
"""

import json
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

_EXPERIMENTS = {"pull_request", "resubmit_of", "rematch_of"}
_OF_A_JOB = sa.text("SELECT body FROM job_definitions WHERE job_id = :id")
_PLACE_JOB = sa.text(
    "UPDATE jobs SET number = :number, place = :place, suite = :suite, branch = :branch,"
    " is_experiment = :is_experiment, targets = :targets, toolchains = :toolchains WHERE id = :id"
)


def upgrade() -> None:
    for name in ("number", "place"):
        op.add_column("jobs", sa.Column(name, sa.BigInteger(), nullable=False, server_default="0"))
    for name in ("suite", "branch", "targets", "toolchains"):
        op.add_column("jobs", sa.Column(name, sa.Text(), nullable=False, server_default=""))
    for table, name in (("jobs", "is_experiment"), ("results", "is_timed")):
        op.add_column(
            table, sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false())
        )
    op.add_column("jobs", sa.Column("previous", sa.Text()))
    _place_jobs()
    op.execute("UPDATE jobs SET previous = '' WHERE finished_at IS NOT NULL")
    op.execute("UPDATE results SET is_timed = TRUE WHERE id IN (SELECT result_id FROM timings)")
    op.drop_table("series")
    op.drop_table("timings")
    for index in ("jobs_name_submitted_at", "jobs_state_submitted_at", "results_program_job_id"):
        op.drop_index(f"ix_{index}")
    for table, *columns in (
        ("jobs", "number"),
        ("jobs", "name", "number"),
        ("jobs", "state", "number"),
        ("jobs", "suite", "branch", "number"),
        ("results", "program", "job_id", "case_name"),
        ("results", "is_timed", "program", "job_id"),
    ):
        op.create_index("_".join(["ix", table, *columns]), table, columns)
    op.create_table(
        "speakers",
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("name", "branch")),
        sa.PrimaryKeyConstraint("name", "branch", name="pk_speakers"),
    )
    op.create_table(
        "job_gates",
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("job_id", "body")),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_job_gates_job_id"),
        sa.PrimaryKeyConstraint("job_id", name="pk_job_gates"),
    )


def _place_jobs() -> None:
    connection = op.get_bind()
    suites: dict[tuple[str | None, ...], str] = {}
    lines: dict[tuple[str, ...], dict[tuple[str, str], int]] = {}
    listing = "SELECT id, name, origin, submitter, parent FROM jobs ORDER BY submitted_at, id"
    for number, job in enumerate(connection.execute(sa.text(listing)).all(), start=1):
        definition = json.loads(connection.scalar(_OF_A_JOB, {"id": job.id}) or "{}")
        labels, targets = definition.get("labels", {}), definition.get("targets", [])
        places = {
            json.dumps(
                [
                    each["name"],
                    each["device"],
                    each["arch"],
                    each["on"],
                    each.get("emulate", False),
                ],
                sort_keys=True,
            )
            for each in targets
        }
        row = {
            "id": job.id,
            "number": number,
            "place": number,
            "suite": "",
            "branch": labels.get("branch", ""),
            "is_experiment": bool(_EXPERIMENTS & labels.keys())
            or labels.get("branch", "").startswith("gh-readonly-queue/"),
            "targets": "\n".join(sorted(places)),
            "toolchains": ", ".join(sorted({each["toolchain"] for each in targets})),
        }
        if targets and not (job.parent or definition.get("bundling") or "rematch_of" in labels):
            row["suite"] = _suite_of(job, definition, row["targets"], suites)
            if "commit" in labels and not row["is_experiment"]:
                line = lines.setdefault((row["suite"], row["branch"], job.submitter), {})
                row["place"] = _place_of(labels, number, line)
        connection.execute(_PLACE_JOB, row)


def _place_of(labels: dict[str, str], number: int, line: dict[tuple[str, str], int]) -> int:
    """A rerun, and a further run of the latest commit, stand with that commit."""
    commit, run = labels["commit"], labels.get("run", "")
    latest = max(line.values(), default=0)
    known = line.get((commit, run)) or (latest if line.get((commit, "")) == latest else None)
    place = line[commit, run] = known or number
    line[commit, ""] = max(place, line.get((commit, ""), 0))
    return place


def _suite_of(
    job: Any, definition: dict[str, Any], targets: str, suites: dict[tuple[str | None, ...], str]
) -> str:
    """Jobs of one name are one suite if they share a target, and an origin or a program's files."""
    contents = [
        json.dumps([program["name"], sorted(program["model"]["files"].values())])
        for program in definition["programs"][:8]
    ]
    marks = [
        (job.name, place, mark)
        for place in (targets, *targets.splitlines())
        for mark in (job.origin, *contents)
    ]
    known = next((suites[mark] for mark in marks if mark in suites), None)
    # Revision 0001 kept no origin, so its suite goes on with the first job that has one.
    suite = suites.pop((job.name, targets, None), None) if known is None else known
    suites.update(dict.fromkeys(marks, suite or job.id))
    return str(suite or job.id)
