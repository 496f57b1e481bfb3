"""The store's statistics in Prometheus's format."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from ireefleet.store import Store
from ireefleet.store.counters import BUCKETS
from ireefleet.store.statistics import Rows, measure
from ireefleet_jobs.base.outcomes import Step


@dataclass
class FleetCollector(Collector):
    store: Store

    def collect(self) -> Iterator[Metric]:
        figures, lease = measure(self.store.database), self.store.leases.state()
        statuses = self.store.devices.statuses(self.store.devices.live_nodes())
        devices = Counter((each.node, each.kind, each.health.value) for each in statuses)
        counts = {(step, state): count for step, state, count in figures.open_tasks}
        for name, state in (("queue_depth", "waiting"), ("running_tasks", "running")):
            rows = [(step.value, counts.get((step, state), 0)) for step in Step]
            yield _gauge(name, f"Tasks that are {state}", ["step"], rows)
        yield _gauge("unplanned_cases", "Cases with no task yet", [], [[figures.unplanned_cases]])
        yield _gauge("jobs", "Jobs", ["state"], figures.jobs)
        yield _gauge(
            "longest_wait_seconds", "Of the tasks that wait now", [], [[figures.longest_wait]]
        )
        yield _gauge(
            "devices",
            "Devices",
            ["node", "kind", "health"],
            [(*k, n) for k, n in devices.items()],
        )
        yield _gauge("scheduler_up", "1 while work can start", [], [[not lease.why_unready]])
        yield _histogram(
            "queue_wait_seconds", "Until a task's first attempt", ["step"], figures.waits
        )
        yield _histogram("task_seconds", "Of each attempt", ["step", "outcome"], figures.attempts)
        hits = CounterMetricFamily(
            "ireefleet_cache_hits", "Tasks that a job was spared", labels=["step"]
        )
        for step, count in figures.cache_hits:
            hits.add_metric([step], count)
        yield hits


def _gauge(name: str, meaning: str, labels: Sequence[str], rows: Rows) -> Metric:
    family = GaugeMetricFamily(f"ireefleet_{name}", meaning, labels=labels)
    for *values, figure in rows:
        family.add_metric(values, figure)
    return family


def _histogram(name: str, meaning: str, labels: Sequence[str], rows: Rows) -> Metric:
    family = HistogramMetricFamily(f"ireefleet_{name}", meaning, labels=labels)
    for row in rows:
        total, *counts = row[len(labels) :]
        buckets = list(zip([*map(str, BUCKETS), "+Inf"], counts, strict=True))
        family.add_metric(row[: len(labels)], buckets, total)
    return family
