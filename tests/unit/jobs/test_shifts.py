"""A shift in a series of times is put on the job at which it happened."""

import random

import pytest

from ireefleet_jobs.timing.shifts import find_shifts


def shifts_in(levels, noisy=()):
    chance = random.Random(2)
    times = [level * chance.gauss(1, 0.02) for level in levels]
    return find_shifts(times, [index in noisy for index in range(len(levels))])


@pytest.mark.parametrize(
    ("levels", "starts"),
    [
        ([1], []),
        ([1] * 40, []),
        ([1] * 20 + [3] + [1] * 20, []),
        ([1] * 10 + [1.3] * 5, [10]),
        ([1] * 30 + [1.5] * 6 + [1] * 30, [30, 36]),
        ([1] * 20 + [1.02] * 20, []),
        ([1] * 20 + [1.3], []),
        ([1] * 5 + [10] * 2, [5]),
        ([1] * 20 + [10] * 2, [20]),
        ([1] * 2 + [10] * 10, [2]),
        ([1] * 10 + [10] * 2 + [1] * 10, []),
        ([1] + [10] * 10, [1]),
        ([1, 1, 10, 10], [2]),
        ([1, 10], [1]),
    ],
)
def test_a_shift_starts_at_the_first_job_of_a_new_level(levels, starts):
    assert [each.start for each in shifts_in(levels)] == starts


@pytest.mark.parametrize(("slow", "is_confirmed"), [(1, False), (2, False), (3, True)])
def test_a_large_step_is_reported_from_its_first_job_on(slow, is_confirmed):
    (shift,) = shifts_in([1] * 5 + [10] * slow)
    assert shift == (5, pytest.approx(10, rel=0.1), is_confirmed)


@pytest.mark.parametrize(
    ("levels", "noisy", "starts"),
    [
        ([1] * 10 + [10] * 6, [10], [10]),
        ([1] * 10 + [1.5] * 10, [8, 9, 10, 11], [10]),
        ([1] * 10 + [100] * 10, range(10, 20), [10]),
        ([1] * 5 + [10] * 2, range(7), [5]),
        ([1] * 10 + [4] * 10, range(10, 20), []),
        ([1] * 10 + [3] * 4 + [1] * 10, range(10, 14), []),
        ([1] * 10 + [4], [10], []),
    ],
)
def test_a_noisy_run_counts_only_for_what_load_cannot_explain(levels, noisy, starts):
    assert [each.start for each in shifts_in(levels, noisy)] == starts


def test_the_ratio_is_that_of_the_two_levels():
    (shift,) = shifts_in([503] * 6 + [1.4] * 6)
    assert shift.ratio == pytest.approx(1.4 / 503, rel=0.05)
