"""What a set of timing samples says."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True)
class Estimate:
    median: float
    low: float
    high: float


def estimate_median(samples: Sequence[float]) -> Estimate:
    """The median with its 95% interval, from order statistics: no distribution is assumed.

    The interval misses the true median only if few samples fall on one side of it, and the
    number on one side is binomial. Six samples are the fewest that reach 95%.
    """
    ordered = sorted(samples)
    count = len(ordered)
    rank, tail, ways = 0, 1, 1
    while True:
        ways = ways * (count - rank) // (rank + 1)
        if 40 * (tail + ways) > 2**count or rank + 1 >= math.ceil(count / 2):
            return Estimate(median(ordered), ordered[rank], ordered[count - 1 - rank])
        rank, tail = rank + 1, tail + ways
