"""Running totals for the metrics, so that a scrape reads a few rows however old the store is."""

from bisect import bisect_left

import sqlalchemy as sa

from ireefleet.store.database import Database
from ireefleet.store.schema import counters
from ireefleet_jobs.base.outcomes import Step

BUCKETS = (0.01, 0.1, 1.0, 10.0, 60.0, 600.0)
"""Upper bounds in seconds. A row's `bucket` is an index of these, or one past them."""
ATTEMPT, WAIT, CACHE_HIT = "attempt", "wait", "cache_hit"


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
