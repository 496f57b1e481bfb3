"""Timing a call, the same way for a compiled module and for its framework."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from statistics import median
from time import perf_counter

_ROUNDS = 48
"""The samples that a benchmark's time is divided into, if its calls are quick enough."""
_SHORTEST_BATCH = 1e-3
_COLD_MATTERS_BELOW = 0.1
_MOST_TIMED_TOKENS = 16

Repeat = Callable[[int], object]
"""Makes a call that many times, and returns when all are done."""


def one_by_one(call: Callable[[], object]) -> Repeat:
    def repeat(count: int) -> None:
        for _ in range(count):
            call()

    return repeat


class Sampler:
    def __init__(
        self, repeat: Repeat, warm_up: float, batch_seconds: float = _SHORTEST_BATCH
    ) -> None:
        """Quick calls are timed in batches, so that the clock's cost vanishes."""
        self._repeat, self._batch = repeat, 1
        repeat(1)  # The first call pays for lazy set-up, which would spoil the estimate.
        self.estimate = self._median_within(warm_up / 2)
        self._batch = max(1, min(1000, round(batch_seconds / self.estimate)))
        if self.estimate < warm_up:
            self.estimate = self._median_within(warm_up / 2)

    def sample(self, seconds: float) -> float:
        """Seconds per call: the median over a stretch of about that long."""
        if self.estimate < _COLD_MATTERS_BELOW:
            self._repeat(1)  # Something else has had the caches since the last sample.
        return self._median_within(seconds)

    def _median_within(self, seconds: float) -> float:
        times = list[float]()
        end = perf_counter() + seconds
        while not times or perf_counter() + times[-1] * self._batch / 2 < end:
            start = perf_counter()
            self._repeat(self._batch)
            times.append((perf_counter() - start) / self._batch)
        return median(times)


class TokenSampler:
    """Times a generation: the first token, and apart from that each later one."""

    def __init__(self, generate: Callable[[], Iterable[float]]) -> None:
        """`generate` gives the `perf_counter` at which each token was chosen."""
        self._generate = generate
        self.first_token = 0.0
        """The seconds to the first token, in the latest sample."""
        began = perf_counter()
        list(generate())  # The first run pays for lazy set-up.
        self.estimate = perf_counter() - began
        """The seconds of one whole generation."""

    def sample(self, seconds: float) -> float:
        """Generate for about that long, and give the median seconds of a later token."""
        firsts, later = list[float](), list[float]()
        end = perf_counter() + seconds
        while not firsts or perf_counter() + self.estimate / 2 < end:
            moments = [perf_counter(), *self._generate()]
            first, *others = (after - before for before, after in pairwise(moments))
            firsts.append(first)
            later += others
        self.first_token = median(firsts)
        return median(later)


def timed_tokens(max_new_tokens: int) -> int:
    """Choose how many tokens one timed generation has. It goes on past the end token."""
    return max(2, min(max_new_tokens, _MOST_TIMED_TOKENS))


def rounds_for(seconds: float, fewest: int, per_call: float, most: int = _ROUNDS) -> int:
    return max(fewest, min(most, int(seconds / per_call)))
