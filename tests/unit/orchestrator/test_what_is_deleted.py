"""An age or a size that decides what is deleted has one reading, or is refused."""

from datetime import timedelta

import pytest

from ireefleet import RequestError
from ireefleet.cli.server import RetentionOptions
from ireefleet_jobs.results.administration import StatedRetention

AGES = ("older_than", "logs_older_than", "results_older_than")
AMBIGUOUS = [
    (30, "seconds or days"),
    (0.5, "seconds or days"),
    ("30", "seconds or days"),
    ("6M", "6 minutes or 6 months"),
    ("6m", "6 minutes or 6 months"),
    ("1y6m", "6 minutes or 6 months"),
    ("6 months", "in days"),
]


@pytest.mark.parametrize("key", AGES)
@pytest.mark.parametrize(("age", "readings"), AMBIGUOUS)
def test_an_age_with_two_readings_is_refused_with_both(key, age, readings):
    with pytest.raises(RequestError, match=readings):
        StatedRetention.of({key: age})


@pytest.mark.parametrize(
    ("age", "seconds"),
    [(0, 0), ("0", 0), ("30s", 30), ("6min", 360), ("1h30m", 5400), (timedelta(2), 172_800)],
)
def test_an_age_with_one_reading_is_taken(age, seconds):
    assert StatedRetention(older_than=age).older_than == seconds


@pytest.mark.parametrize("size", [50, "50", " 0.5 "])
def test_a_size_with_no_unit_is_refused(size):
    with pytest.raises(RequestError, match="bytes or gigabytes"):
        StatedRetention(max_size=size)


@pytest.mark.parametrize(
    ("options", "readings"),
    [
        ({"retain_age": "6M"}, "6 minutes or 6 months"),
        ({"retain_results": "6M"}, "6 minutes or 6 months"),
        ({"retain_size": "200"}, "bytes or gigabytes"),
    ],
)
def test_a_server_refuses_the_same(options, readings):
    with pytest.raises(RequestError, match=readings):
        RetentionOptions(**options).rule()


def test_a_rule_means_the_same_after_its_way_to_a_server():
    rule = StatedRetention(older_than="10y", logs_older_than="1ms", max_size="1.5TiB")
    assert StatedRetention.of(rule.model_dump()) == rule
