import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ireefleet_jobs.results.report import Report, Result, Timing
from ireefleet_jobs.timing.speeds import (
    Estimate,
    compare_recorded,
    paired_ratio,
    speed_of,
    unpaired_ratio,
)
from ireefleet_jobs.workflows.bisect import narrow


@pytest.mark.parametrize(
    ("ratio", "speed"),
    [
        ((1.15, 1.12, 1.18), "slower"),
        ((0.85, 0.83, 0.87), "faster"),
        ((1.02, 1.019, 1.021), "same"),  # Certain, but too small to matter.
        ((1.15, 1.01, 1.30), "inconclusive"),  # Large, but with no margin over the noise.
        ((1.00, 0.90, 1.10), "inconclusive"),
    ],
)
def test_a_verdict_needs_both_size_and_margin(ratio, speed):
    assert speed_of(Estimate(*ratio), 0.05) == speed


def test_taking_turns_sees_through_a_drift_that_hides_the_difference_otherwise():
    chance = random.Random(1)
    machine = [chance.uniform(1, 2) for _ in range(60)]
    ours, theirs = ([factor * m * chance.gauss(1, 0.02) for m in machine] for factor in (1.15, 1))
    assert speed_of(paired_ratio(ours, theirs), 0.05) == "slower"
    assert speed_of(unpaired_ratio(ours, theirs), 0.05) == "inconclusive"


def test_times_on_record_from_unlike_hardware_decide_nothing():
    def report(ms, hardware):
        figures = {"median_ms": ms, "ci_low_ms": ms, "ci_high_ms": ms, "samples_ms": [ms] * 9}
        timing = Timing(**figures, hardware=hardware, heat=str(ms))
        result = Result(
            program="p", case="c", target="t", outcome="ran", step="benchmark", timing=timing
        )
        return Report(job="j", name="n", state="succeeded", steps={}, results=[result])

    def verdict(hardware):
        return compare_recorded(report(2, hardware), report(1, "old"), 0.05).results[0].comparison

    assert (verdict("old").verdict, verdict("new").verdict) == ("slower", "inconclusive")
    assert "new against old" in verdict("new").note


@given(st.integers(1, 40), st.integers(0, 40), st.sets(st.integers(1, 80)))
def test_bisection_brackets_the_first_bad_one_around_those_that_it_cannot_test(good, bad, broken):
    def test(name):
        yield from ()
        return "untestable" if name in broken else "good" if name < good else "bad"

    with pytest.raises(StopIteration) as end:
        next(narrow(range(good + bad + 1), test))
    last_good, *between, first_bad = end.value.value
    assert last_good < good <= first_bad
    assert set(between) <= broken
