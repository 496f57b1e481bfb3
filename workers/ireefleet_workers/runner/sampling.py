"""Timing a call, the same way for a compiled module and for its framework."""

from collections.abc import Callable
from time import perf_counter

_SHORTEST_SAMPLE = 1e-3
_MOST_SAMPLES = 10_000


def sample(call: Callable[[], object], seconds: float, fewest: int) -> list[float]:
    """Seconds per call. Quick calls are timed in batches, so that the clock's cost vanishes."""
    call()  # The first call pays for lazy set-up, which would spoil the estimate below.
    start, warm_calls = perf_counter(), 0
    while not warm_calls or perf_counter() - start < seconds / 5:
        call()
        warm_calls += 1
    batch = max(1, round(_SHORTEST_SAMPLE * warm_calls / (perf_counter() - start)))

    samples: list[float] = []
    end = perf_counter() + seconds
    while len(samples) < fewest or (perf_counter() < end and len(samples) < _MOST_SAMPLES):
        start = perf_counter()
        for _ in range(batch):
            call()
        samples.append((perf_counter() - start) / batch)
    return samples
