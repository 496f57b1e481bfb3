"""How one time compares with another."""

from enum import StrEnum

from ireefleet_jobs.base.value import Value


class Speed(StrEnum):
    """The verdict of a comparison of two times."""

    FASTER = "faster"
    SLOWER = "slower"
    SAME = "same"
    INCONCLUSIVE = "inconclusive"


class Comparison(Value):
    """A result's time over that of another, with the ratio's 95% interval."""

    against: str
    verdict: Speed
    ratio: float
    ci_low: float
    ci_high: float
    interleaved: bool
    is_unlike: bool = False
    """The hardware or the method differs, as `note` says."""
    note: str = ""
