"""Figures about the whole fleet. They come from the store, so every server gives the same."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from ireefleet.store.database import Database
from ireefleet.store.schema import attempts, job_tasks, jobs, tasks

BUCKETS = (0.01, 0.1, 1.0, 10.0, 60.0, 600.0)
Rows = Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Statistics:
    jobs: Rows
    """State, count."""
    open_tasks: Rows
    """Step, state, count."""
    longest_wait: float
    waits: Rows
    """Step, then a histogram: the sum, the count within each of `BUCKETS`, and the whole count."""
    attempts: Rows
    """Step, outcome, then a histogram."""
    cache_hits: Rows
    """Step, count."""


def measure(database: Database) -> Statistics:
    count, step = sa.func.count(), tasks.c.step

    def histogram(seconds: sa.ColumnElement[float], *labels: Any) -> sa.Select[Any]:
        within = [count.filter(seconds <= bound) for bound in BUCKETS]
        query = sa.select(*labels, sa.func.sum(seconds), *within, count)
        return query.join_from(attempts, tasks).group_by(*labels)

    open_tasks = sa.select(step, tasks.c.state, count).where(
        tasks.c.state.in_(["waiting", "running"])
    )
    waits = histogram(attempts.c.started_at - tasks.c.created_at, step).where(
        attempts.c.number == 1
    )
    took = histogram(attempts.c.finished_at - attempts.c.started_at, step, attempts.c.outcome)
    hits = sa.select(step, count).join_from(job_tasks, tasks).where(job_tasks.c.cached)
    with database.reading() as connection:
        oldest = connection.scalar(
            sa.select(sa.func.min(tasks.c.created_at)).where(tasks.c.state == "waiting")
        )
        return Statistics(
            jobs=connection.execute(sa.select(jobs.c.state, count).group_by(jobs.c.state)).all(),
            open_tasks=connection.execute(open_tasks.group_by(step, tasks.c.state)).all(),
            longest_wait=time.time() - oldest if oldest else 0.0,
            waits=connection.execute(waits).all(),
            attempts=connection.execute(took.where(attempts.c.outcome.is_not(None))).all(),
            cache_hits=connection.execute(hits.group_by(step)).all(),
        )
