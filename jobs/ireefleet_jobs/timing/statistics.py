"""What a set of timing samples says."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median, quantiles

SHORTEST_LEVEL = 3
"""Fewer points than this at another level may be a disturbance."""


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


def find_shifts(series: Sequence[float], threshold: float) -> list[tuple[int, float]]:
    """Where a series moves to another level and stays: the first index there, and the ratio."""
    if len(logs := [math.log(value) for value in series]) < 2 * SHORTEST_LEVEL:
        return []
    # From neighbours' differences, which a shift hardly touches. The factor makes it a deviation.
    noise = 1.05 * median(abs(after - before) for before, after in pairwise(logs))

    def step(start: int, at: int, end: int) -> float:
        return median(logs[at:end]) - median(logs[start:at])

    def scatter(values: Sequence[float]) -> float:
        middle = median(values)
        return sum(abs(value - middle) for value in values)

    def split(start: int, end: int) -> list[int]:
        places = range(start + SHORTEST_LEVEL, end - SHORTEST_LEVEL + 1)
        at = min(places, key=lambda at: scatter(logs[start:at]) + scatter(logs[at:end]), default=0)
        margin = at and 5 * noise * math.sqrt(1 / (at - start) + 1 / (end - at))
        if at and abs(step(start, at, end)) > max(margin, math.log1p(threshold)):
            return [*split(start, at), at, *split(at, end)]
        return []

    # Also in short stretches, or a level that came and went would hide in the long one around it.
    window = 4 * SHORTEST_LEVEL
    found = set(split(0, len(logs)))
    for start in range(0, len(logs) - window // 2, SHORTEST_LEVEL):
        end = min(start + window, len(logs))
        found |= {
            at for at in split(start, end) if all(abs(at - f) >= SHORTEST_LEVEL for f in found)
        }
    edges = [0, *sorted(found), len(logs)]
    steps = [(at, step(a, at, b)) for a, at, b in zip(edges, edges[1:], edges[2:], strict=False)]
    return [(at, math.exp(size)) for at, size in steps if abs(size) > math.log1p(threshold)]
