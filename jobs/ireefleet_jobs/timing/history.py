"""A case's times over many jobs, on one device."""

from collections.abc import Sequence
from datetime import datetime

from ireefleet_jobs.base.value import Value
from ireefleet_jobs.timing.statistics import SHORTEST_LEVEL, find_shifts

_THRESHOLD = 0.05
_THRESHOLD_IN_NOISE = 2.0
"""A machine that is always busy has no quiet runs. It can still show a time that has tripled."""


class Point(Value):
    """One time in a series."""

    at: datetime
    job: str
    result: str
    toolchain: str
    median_ms: float
    ci_low_ms: float
    ci_high_ms: float
    is_noisy: bool
    shift: float | None = None
    """If a new level starts here: its time over that of the level before."""
    changed: list[str] = []
    """At a shift: how its job differs from that of the point before."""
    job_name: str = ""
    labels: dict[str, str] = {}


class Series(Value):
    """The times of one case on one device, over many jobs."""

    program: str
    case: str
    target: str
    device_id: str
    method: str
    """The hardware, the mode and the threads. A change in any of them starts another series."""
    submitter: str = ""
    source: str = ""
    """The path that its latest point was submitted from."""
    points: list[Point] = []
    """Oldest first."""
    finding: str = ""

    def with_points(self, points: Sequence[Point]) -> "Series":
        quiet = [point for point in points if not point.is_noisy]
        is_quiet = len(quiet) >= 2 * SHORTEST_LEVEL
        counted, threshold = (quiet, _THRESHOLD) if is_quiet else (points, _THRESHOLD_IN_NOISE)
        shifts = find_shifts([point.median_ms for point in counted], threshold)
        ratios = {counted[index].result: ratio for index, ratio in shifts}
        if not is_quiet and not shifts:
            finding = (
                f"Too little to tell whether its time has shifted: that takes {2 * SHORTEST_LEVEL} "
                f"runs on a quiet machine, and it has {len(quiet)}."
            )
        else:
            said = [f"{r:.2f}× from job {counted[i].job} on" for i, r in shifts]
            finding = f"It shifted: {'; '.join(said)}." if said else "No shift."
        marked = [point.replace(shift=ratios.get(point.result)) for point in points]
        return self.replace(points=marked, finding=finding)
