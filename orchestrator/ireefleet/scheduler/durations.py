"""How much of a slot a task takes, from how long others of its kind took.

A node that got one quick task at a time would idle through each round trip and each commit. So
quick tasks book only a share of a slot, and queue on the node, which runs as many as it has slots.
"""

import math

from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.devices.inventory import Needs

_AHEAD = 0.4
"""Seconds of work that a slot may have queued."""
_LEAST_SHARE = 1 / 256
_MOST_KINDS = 10_000


class DurationEstimates:
    def __init__(self) -> None:
        self._seconds: dict[tuple[Step, Needs], float] = {}

    def record(self, step: Step, needs: Needs, seconds: float) -> None:
        if len(self._seconds) > _MOST_KINDS:
            self._seconds.clear()
        usual = self._seconds.get((step, needs), _AHEAD)
        self._seconds[step, needs] = 0.7 * usual + 0.3 * min(seconds, 10 * _AHEAD)

    def share(self, step: Step, needs: Needs) -> float:
        """A power of two, so that sums of shares are exact."""
        share = min(1.0, max(_LEAST_SHARE, self._seconds.get((step, needs), _AHEAD) / _AHEAD))
        return 2.0 ** math.ceil(math.log2(share))
