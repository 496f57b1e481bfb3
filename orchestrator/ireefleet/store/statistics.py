"""Figures about the whole fleet. They come from the store, so every server gives the same.

Each transaction adds to running totals, so that a scrape reads few rows however old the store is.
"""

import time
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from ireefleet.store.database import Database, Row
from ireefleet.store.jobs import IS_OPEN
from ireefleet.store.schema import counters, jobs, tasks
from ireefleet_jobs.base.outcomes import Step

BUCKETS = (0.01, 0.1, 1.0, 10.0, 60.0, 600.0)
"""Upper bounds in seconds. A row's `bucket` is an index of these, or one past them."""
ATTEMPT, WAIT, CACHE_HIT = "attempt", "wait", "cache_hit"
Rows = Sequence[Sequence[Any]]


class CounterUpdates:
    """What one transaction adds."""

    def __init__(self, database: Database, connection: sa.Connection) -> None:
        self._database, self._connection = database, connection
        self._added: dict[tuple[str, str, str, int], tuple[int, float]] = {}

    def count_attempt(self, step: Step, outcome: str, seconds: float, waited: float | None) -> None:
        self._add(ATTEMPT, step, outcome, seconds)
        if waited is not None:
            self._add(WAIT, step, "", waited)

    def count_cache_hit(self, step: Step) -> None:
        self._add(CACHE_HIT, step, "", 0)

    def flush(self) -> None:
        names = counters.c.keys()
        rows = [dict(zip(names, (*key, *sums), strict=True)) for key, sums in self._added.items()]
        if rows:
            self._connection.execute(self._database.insert_or_add(counters), rows)
        self._added.clear()

    def _add(self, metric: str, step: Step, outcome: str, seconds: float) -> None:
        key = (metric, step.value, outcome, bisect_left(BUCKETS, seconds))
        events, total = self._added.get(key, (0, 0.0))
        self._added[key] = (events + 1, total + max(seconds, 0))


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
