"""What a set of timing samples says."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median, quantiles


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


def paired_ratio(samples: Sequence[float], baseline: Sequence[float]) -> Estimate:
    """For samples that were taken in turns: whatever disturbed one round cancels within it."""
    return estimate_median([ours / theirs for ours, theirs in zip(samples, baseline, strict=False)])


def unpaired_ratio(samples: Sequence[float], baseline: Sequence[float]) -> Estimate:
    """For separate runs. Between them a machine drifts by more than the interval of either median
    shows, so the bounds are at least as wide as the quartiles."""

    def widened(each: Sequence[float]) -> Estimate:
        estimate, (low, _, high) = estimate_median(each), quantiles(each)
        return Estimate(estimate.median, min(low, estimate.low), max(high, estimate.high))

    ours, theirs = widened(samples), widened(baseline)
    return Estimate(ours.median / theirs.median, ours.low / theirs.high, ours.high / theirs.low)


def spread(samples: Sequence[float]) -> float:
    """The distance between the quartiles, as a share of the median."""
    low, middle, high = quantiles(samples)
    return (high - low) / middle
