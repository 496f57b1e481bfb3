"""Figures about the whole fleet. They come from the store, so every server gives the same."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from ireefleet.store.counters import ATTEMPT, BUCKETS, CACHE_HIT, WAIT
from ireefleet.store.database import Database, Row
from ireefleet.store.jobs import IS_OPEN
from ireefleet.store.schema import counters, jobs, tasks

Rows = Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Statistics:
    jobs: Rows
    """State, count."""
    open_tasks: Rows
    """Step, state, count."""
    unplanned_cases: int
    longest_wait: float
    waits: Rows
    """Step, then a histogram: the sum, the count within each of `BUCKETS`, and the whole count."""
    attempts: Rows
    """Step, outcome, then a histogram."""
    cache_hits: Rows
    """Step, count."""


def measure(database: Database) -> Statistics:
    count, step = sa.func.count(), tasks.c.step
    unplanned = sa.select(sa.func.sum(jobs.c.unplanned)).where(IS_OPEN)
    open_tasks = sa.select(step, tasks.c.state, count).where(
        tasks.c.state.in_(["waiting", "running"])
    )
    with database.reading() as connection:
        oldest = connection.scalar(
            sa.select(sa.func.min(tasks.c.created_at)).where(tasks.c.state == "waiting")
        )
        totals = connection.execute(sa.select(counters)).all()
        return Statistics(
            jobs=connection.execute(sa.select(jobs.c.state, count).group_by(jobs.c.state)).all(),
            open_tasks=connection.execute(open_tasks.group_by(step, tasks.c.state)).all(),
            unplanned_cases=connection.scalar(unplanned) or 0,
            longest_wait=time.time() - oldest if oldest else 0.0,
            waits=_histograms(totals, WAIT),
            attempts=_histograms(totals, ATTEMPT),
            cache_hits=[(row.step, row.events) for row in totals if row.metric == CACHE_HIT],
        )


def _histograms(totals: Sequence[Row], metric: str) -> Rows:
    groups: dict[tuple[str, ...], list[Row]] = {}
    for row in totals:
        if row.metric == metric:
            groups.setdefault(tuple(filter(None, (row.step, row.outcome))), []).append(row)
    histograms = []
    for labels, rows in groups.items():
        within = [
            sum(row.events for row in rows if row.bucket <= index)
            for index in range(len(BUCKETS) + 1)
        ]
        histograms.append((*labels, sum(row.seconds for row in rows), *within))
    return histograms
