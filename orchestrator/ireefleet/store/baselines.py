"""Which earlier job another one is held against."""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from ireefleet.store.database import Database
from ireefleet.store.labels import has_any_key, has_labels
from ireefleet.store.schema import job_labels, jobs, results
from ireefleet_jobs.base.outcomes import NO_VERDICT
from ireefleet_jobs.results.report import JobState, JobSummary
from ireefleet_jobs.spec.labels import BRANCH, EXPERIMENTS

_MOST_CANDIDATES = 200
_IS_A_VERDICT = results.c.outcome.not_in([outcome.value for outcome in sorted(NO_VERDICT)])
_CAN_BE_A_BASELINE = sa.and_(
    jobs.c.state.in_([JobState.SUCCEEDED.value, JobState.FAILED.value]),
    jobs.c.parent.is_(None),
    ~jobs.c.is_removed,
    sa.exists().where(results.c.job_id == jobs.c.id, _IS_A_VERDICT),
)
_IS_AN_EXPERIMENT = has_any_key(*EXPERIMENTS)


def latest_of_each_branch() -> sa.Select[Any]:
    """The ids of those jobs, for each user. One that left something out replaces no whole one."""
    newest_first = sa.func.row_number().over(
        partition_by=(job_labels.c.value, jobs.c.submitter, jobs.c.scope == ""),
        order_by=jobs.c.submitted_at.desc(),
    )
    ranked = (
        sa.select(jobs.c.id, newest_first.label("rank"))
        .join(job_labels)
        .where(job_labels.c.key == BRANCH, _CAN_BE_A_BASELINE, ~_IS_AN_EXPERIMENT)
        .subquery()
    )
    return sa.select(ranked.c.id).where(ranked.c.rank == 1)


class Baselines:
    def __init__(self, database: Database) -> None:
        self._database = database

    def find(
        self, job_id: str, user: str, labels: Mapping[str, str], name: str | None = None
    ) -> str | None:
        """The latest job before this one that has the labels and the name, and has verdicts.

        A pull request comes last, since anyone may call a branch of theirs `main`. So does a job
        that left out what this one has. The user's own come before another's, and a job that ran
        the same programs before one of another suite.
        """
        with self._database.reading() as connection:
            this = connection.execute(sa.select(jobs).filter_by(id=job_id)).one()
            is_partial = jobs.c.scope.not_in(["", this.scope])
            rank = sa.case((_IS_AN_EXPERIMENT, 2), (is_partial, 1), else_=0).label("rank")
            query = sa.select(jobs.c.id, rank).where(_CAN_BE_A_BASELINE, has_labels(labels))
            query = query.where(jobs.c.submitted_at < this.submitted_at)
            query = query.where(jobs.c.name == name) if name else query
            query = query.order_by(rank, jobs.c.submitter != user, jobs.c.submitted_at.desc())
            rows = connection.execute(query.limit(_MOST_CANDIDATES)).all()
            candidates = [str(row.id) for row in rows if row.rank < 2 or rows[0].rank == 2]
            alike = (id for id in candidates if _has_a_verdict_in_common(connection, id, job_id))
            return next(alike, candidates[0] if candidates else None)

    def run_before(self, job: JobSummary) -> str | None:
        """The job before it on its branch, or if it has no branch, the one before of its name."""
        if BRANCH in job.labels:
            return self.find(job.id, job.submitter, {BRANCH: job.labels[BRANCH]})
        return self.find(job.id, job.submitter, {}, job.name)


def _has_a_verdict_in_common(connection: sa.Connection, earlier: str, later: str) -> bool:
    def tested_in(job_id: str) -> sa.Select[Any]:
        return sa.select(*results.c["program", "target"]).filter_by(job_id=job_id)

    shared = sa.intersect(tested_in(earlier).where(_IS_A_VERDICT), tested_in(later)).limit(1)
    return connection.execute(shared).first() is not None
