"""What shows a failure: the source at its diagnostic, its wrong values, and what ran."""

from ireefleet_jobs.base.value import Value
from ireefleet_jobs.results.explanation import Explanation
from ireefleet_jobs.results.report import AttemptLog


class Excerpt(Value):
    file: str
    line: int
    column: int
    lines: list[tuple[int, str]]


class WrongElement(Value):
    index: list[int]
    got: str
    expected: str
    distance: str


class MismatchGrid(Value):
    """An output as a grid, in which each cell has the worst of the elements that it covers."""

    name: str
    type: str
    expected_type: str
    rtol: float
    atol: float
    wrong: int
    elements: int
    levels: list[list[int]]
    """From 0, which is within the tolerance, to 3."""
    covers: tuple[int, int]
    is_wrapped: bool
    worst: list[WrongElement]


class Evidence(Value):
    result: str
    excerpt: Excerpt | None = None
    pictures: list[MismatchGrid] = []
    attempts: list[AttemptLog] = []
    explanation: Explanation | None = None
    is_gone: bool = False
    """Its files are no longer in the store."""
