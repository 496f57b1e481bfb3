"""The search for the first bad one in a row of toolchains."""

from collections.abc import Callable, Sequence
from typing import Literal

from ireefleet_jobs.base.value import Value
from ireefleet_jobs.results.report import Result

Finding = Literal["good", "bad", "untestable"]


class Trial(Value):
    toolchain: str
    job: str
    finding: Finding
    detail: str


class Bisection(Value):
    first_bad: str | None = None
    last_good: str | None = None
    untestable: list[str] = []
    """Between those two. Any of them may be the true first."""
    message: str
    result: Result | None = None
    """That of `first_bad`, which `Fleet.reproduce` takes."""
    trials: list[Trial]
    reproducer: str | None = None


def narrow(row: Sequence[str], test: Callable[[str], Finding]) -> list[str]:
    """From a good first and a bad last: the last good, those untestable after it, the first bad."""
    good, bad, untestable = 0, len(row) - 1, set()
    while open_ := [index for index in range(good + 1, bad) if index not in untestable]:
        middle = open_[len(open_) // 2]
        match test(row[middle]):
            case "good":
                good = middle
            case "bad":
                bad = middle
            case "untestable":
                untestable.add(middle)
    return list(row[good : bad + 1])
