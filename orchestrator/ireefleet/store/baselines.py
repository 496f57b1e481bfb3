"""Which earlier job another one is held against."""

import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import sqlalchemy as sa

from ireefleet.store.database import Database, Row
from ireefleet.store.labels import has_any_key, has_labels
from ireefleet.store.schema import baseline_searches, job_labels, jobs, results
from ireefleet_jobs.base.outcomes import NO_VERDICT
from ireefleet_jobs.results.administration import BaselineFilter
from ireefleet_jobs.results.report import JobState, JobSummary
from ireefleet_jobs.spec.labels import BRANCH, EXPERIMENTS, parse_labels

_MOST_CANDIDATES = 200
_SEARCH_REMEMBERED = 90 * 86400
"""Seconds. Without an end, each gate that names a commit would keep a job for good."""
_IS_A_VERDICT = results.c.outcome.not_in([outcome.value for outcome in sorted(NO_VERDICT)])
_CAN_BE_A_BASELINE = sa.and_(
    jobs.c.state.in_([JobState.SUCCEEDED.value, JobState.FAILED.value]),
    jobs.c.parent.is_(None),
    ~jobs.c.is_removed,
    sa.exists().where(results.c.job_id == jobs.c.id, _IS_A_VERDICT),
)
_IS_AN_EXPERIMENT = has_any_key(*EXPERIMENTS)


def baselines_to_keep(connection: sa.Connection, pending: Iterable[float]) -> set[str]:
    """Find the jobs that a gate would choose: by a branch, or as gates have asked of late.

    `pending` has the submission times of the jobs whose gates may be yet to come.
    """
    candidates = sa.select(*jobs.c["id", "submitter", "scope", "submitted_at"])
    candidates = candidates.where(_CAN_BE_A_BASELINE).order_by(jobs.c.submitted_at.desc())
    lines = defaultdict[tuple[str, ...], list[Row]](list)
    on_branches = candidates.add_columns(job_labels.c.value).join(job_labels)
    for job in connection.execute(
        on_branches.where(job_labels.c.key == BRANCH, ~_IS_AN_EXPERIMENT)
    ):
        lines[job.submitter, BRANCH, job.value].append(job)
    is_recent = baseline_searches.c.used_at > time.time() - _SEARCH_REMEMBERED
    for text in connection.scalars(sa.select(baseline_searches.c.filter).where(is_recent)).all():
        wanted = BaselineFilter.model_validate_json(text)
        fitting = candidates.where(_fits(parse_labels(wanted.label), wanted.name))
        ordinary = connection.execute(fitting.where(~_IS_AN_EXPERIMENT)).all()
        for job in ordinary or connection.execute(fitting).all():
            lines[job.submitter, text].append(job)

    @cache
    def tested_in(job_id: str) -> frozenset[object]:
        query = _tested_in(job_id).where(_IS_A_VERDICT).distinct()
        return frozenset(map(tuple, connection.execute(query)))

    moments = sorted(pending)
    return {id for line in lines.values() for id in _not_replaced(line, moments, tested_in)}


def _not_replaced(
    newest_first: Sequence[Row],
    moments: Sequence[float],
    tested_in: Callable[[str], frozenset[object]],
) -> Iterator[str]:
    """Yield the jobs that have the latest verdict on some program and target.

    That is the latest now, or before any of the moments. A job that left something out replaces
    only those that left out the same.
    """
    replaced = defaultdict[str, set[object]](set)
    period = None
    for job in newest_first[:_MOST_CANDIDATES]:
        own_period = bisect_right(moments, job.submitted_at)
        if own_period != period:
            period = own_period
            replaced.clear()
        tested = tested_in(job.id)
        if tested - replaced[""] - replaced[job.scope]:
            yield job.id
        replaced[job.scope] |= tested


def _fits(labels: Mapping[str, str], name: str | None) -> sa.ColumnElement[bool]:
    return has_labels(labels) & (jobs.c.name == name) if name else has_labels(labels)


def _tested_in(job_id: str) -> sa.Select[Any]:
    return sa.select(*results.c["program", "target"]).filter_by(job_id=job_id)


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
            query = sa.select(jobs.c.id, rank).where(_CAN_BE_A_BASELINE, _fits(labels, name))
            query = query.where(jobs.c.submitted_at < this.submitted_at)
            query = query.order_by(rank, jobs.c.submitter != user, jobs.c.submitted_at.desc())
            rows = connection.execute(query.limit(_MOST_CANDIDATES)).all()
            candidates = [str(row.id) for row in rows if row.rank < 2 or rows[0].rank == 2]
            alike = (id for id in candidates if _has_a_verdict_in_common(connection, id, job_id))
            return next(alike, candidates[0] if candidates else None)

    def remember(self, wanted: BaselineFilter) -> None:
        """Note how a gate asks for its baseline, so that `gc` keeps what it would find next."""
        now = time.time()
        is_old = baseline_searches.c.used_at < now - _SEARCH_REMEMBERED
        with self._database.writing() as connection:
            connection.execute(sa.delete(baseline_searches).where(is_old))
            connection.execute(
                self._database.insert_or_replace(baseline_searches),
                {"filter": wanted.model_dump_json(), "used_at": now},
            )

    def run_before(self, job: JobSummary) -> str | None:
        """The job before it on its branch, or if it has no branch, the one before of its name."""
        if BRANCH in job.labels:
            return self.find(job.id, job.submitter, {BRANCH: job.labels[BRANCH]})
        return self.find(job.id, job.submitter, {}, job.name)


def _has_a_verdict_in_common(connection: sa.Connection, earlier: str, later: str) -> bool:
    shared = sa.intersect(_tested_in(earlier).where(_IS_A_VERDICT), _tested_in(later)).limit(1)
    return connection.execute(shared).first() is not None
