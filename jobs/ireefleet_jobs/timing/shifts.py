"""Where a series of times moves to another level.

This is optimal partitioning with the biweight loss, as in Fearnhead and Rigaill, "Changepoint
Detection in the Presence of Outliers" (2019): the cheapest way to describe the series as levels,
where each change of level has a price and no single point can cost much.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from statistics import median
from typing import NamedTuple

_OUTLIER = 3.0
"""In deviations. A point that is further from its level costs no more than one this far."""
_PRICE = 16.0
"""Of a change of level. Going there and back takes at least four runs far from the usual level."""
_LEAST_DEVIATION, _USUAL_DEVIATION, _NOISY_DEVIATION = 0.01, 0.05, 0.5
_LEAST_STEP = 1.1
_LEAST_ERRORS = 5
"""A step must be this many of its standard errors."""
_LEAST_BRIEF_STEP = 1.7
_LEAST_STEP_IN_NOISE = 3.0
_LEAST_STEP_INTO_NOISE = 5.0
"""Load alone can make a time nearly this much longer than that of a quiet run."""
_CONFIRMING_RUNS = 3


class Shift(NamedTuple):
    start: int
    """The index of the first time on the new level."""
    ratio: float
    """That level's time over the time of the level before."""
    is_confirmed: bool


def find_shifts(times: Sequence[float], are_noisy: Sequence[bool]) -> list[Shift]:
    if len(times) < 2:
        return []
    logs = [math.log(time) for time in times]
    deviation = _deviation([log for log, noisy in zip(logs, are_noisy, strict=True) if not noisy])
    deviations = [max(deviation, _NOISY_DEVIATION) if noisy else deviation for noisy in are_noisy]

    def level(start: int, end: int) -> tuple[float, bool]:
        """Give the time of a stretch of runs, and whether all of them were noisy."""
        quiet = [times[index] for index in range(start, end) if not are_noisy[index]]
        return median(quiet or times[start:end]), not quiet

    def strength(start: int, at: int, end: int) -> float:
        """The step at `at`, as a multiple of the least that would count there."""
        (before, was_noisy), (after, is_noisy) = level(start, at), level(at, end)
        least = _LEAST_STEP if min(at - start, end - at) >= _CONFIRMING_RUNS else _LEAST_BRIEF_STEP
        error = deviation * math.sqrt(1 / (at - start) + 1 / (end - at))
        least = max(least, math.exp(_LEAST_ERRORS * error))
        if was_noisy or is_noisy:
            could_be_load = was_noisy != is_noisy and is_noisy == (after > before)
            least = _LEAST_STEP_INTO_NOISE if could_be_load else _LEAST_STEP_IN_NOISE
        return abs(math.log(after / before)) / math.log(least)

    # The first and the last few runs cannot pay for a change, so each is tried as a level.
    near_the_ends = (0, 1, 2, len(logs) - 2, len(logs) - 1, len(logs))
    edges = sorted({*near_the_ends, *_partition(logs, deviations)})
    while steps := list(zip(edges, edges[1:], edges[2:], strict=False)):
        weakest = min(steps, key=lambda step: strength(*step))
        if strength(*weakest) >= 1:
            break
        edges.remove(weakest[1])
    shifts: list[Shift] = []
    for start, at, end in steps:
        before, after = level(start, at)[0], level(at, end)[0]
        first = shifts[-1].start if shifts else 0
        exact = first + _best_split(logs[first:end], math.log(before), math.log(after))
        shifts.append(Shift(exact, after / before, len(logs) - exact >= _CONFIRMING_RUNS))
    return shifts


def _best_split(logs: Sequence[float], before: float, after: float) -> int:
    """Place a known step. A noisy run cannot show that there is one, but it does show where."""
    gains = accumulate(abs(log - before) - abs(log - after) for log in logs[:-1])
    return min(enumerate(gains, start=1), key=lambda split: split[1])[0]


def _deviation(logs: Sequence[float]) -> float:
    """Estimate the noise from the differences of neighbours, which a shift hardly touches."""
    if len(logs) < 5:
        return _USUAL_DEVIATION
    return max(_LEAST_DEVIATION, 1.05 * median(abs(b - a) for a, b in pairwise(logs)))


def _partition(logs: Sequence[float], deviations: Sequence[float]) -> list[int]:
    """Find the indices at which the level changes. The levels are chosen among the values."""
    levels = sorted({round(log, 2) for log in logs})
    paths: list[tuple[float, list[int]]] = [(0, [])] * len(levels)  # The cheapest to each level.
    for index, (log, deviation) in enumerate(zip(logs, deviations, strict=True)):
        cheapest, changes = min(paths)
        changing = (cheapest + _PRICE, [*changes, index])
        paths = [
            (cost + min(abs(log - level) / deviation, _OUTLIER) ** 2, changes)
            for level, (cost, changes) in zip(
                levels, (min(p, changing) for p in paths), strict=True
            )
        ]
    return min(paths)[1]
