"""What changed between two jobs. The JSON form of these values is a public format."""

from collections.abc import Collection, Iterable
from enum import StrEnum
from typing import Literal

from ireefleet_jobs.base.errors import RequestError, suggest
from ireefleet_jobs.base.value import Value
from ireefleet_jobs.results.speed import Comparison, Speed


class ChangeKind(StrEnum):
    """In the order in which they matter."""

    BROKE = "broke"
    SLOWER = "slower"
    REMOVED = "removed"
    ADDED = "added"
    DIFFERENT = "different"
    FIXED = "fixed"
    FASTER = "faster"
    LARGER = "larger"
    SMALLER = "smaller"
    DISPATCHES = "dispatches"


ADDED_FAILING = "added-failing"
"""A word for `fail_on` that is no kind: an added case that fails, and is not listed as failing."""
FailOn = str | Iterable[str]


def kinds_to_fail_on(given: FailOn) -> list[str]:
    """From words, or from text such as `broke,slower`."""
    text = given if isinstance(given, str) else ",".join(given)
    words, known = text.lower().replace(",", " ").split(), [*ChangeKind, ADDED_FAILING, "none"]
    for word in words or [""]:
        if word not in known:
            raise RequestError(f"{word!r} is no kind of change to fail on. {suggest(word, known)}")
    return [word for word in dict.fromkeys(words) if word != "none"]


class PairedCase(Value):
    """One case on one target, by its names in the later job if that has it."""

    program: str
    case: str | None
    target: str
    device_id: str | None = None
    """Set where the case ran on several devices."""
    before: str | None
    after: str | None
    """The ids of its results."""

    @property
    def label(self) -> str:
        is_plain = self.case in (None, self.program.rpartition("/")[2])
        name = self.program if is_plain else f"{self.program}/{self.case}"
        return f"{name} on {self.target}" + (f" ({self.device_id})" if self.device_id else "")


class Change(PairedCase):
    """One thing that changed for one case."""

    kind: ChangeKind
    detail: str
    was: str | None = None
    now: str | None = None
    """Its verdicts, such as `passed` and `error at compile`."""
    cause: str | None = None
    """Of its later failure."""
    is_unexpected_failure: bool = False
    """It fails now, and is not listed as failing."""

    def is_among(self, kinds: Collection[str]) -> bool:
        is_added_failing = self.kind is ChangeKind.ADDED and self.is_unexpected_failure
        return self.kind in kinds or (is_added_failing and ADDED_FAILING in kinds)


class Unchecked(PairedCase):
    """A case of which the two jobs cannot say whether it changed."""

    detail: str
    may_hide_a_change: bool
    """The later job gave no verdict, or it fails where the earlier one gave none."""


class TimedCase(PairedCase):
    before_ms: float
    after_ms: float
    comparison: Comparison


class Difference(Value):
    """Something that the two jobs were given, or ran on, and that is not the same."""

    what: Literal["toolchain", "flags", "sources", "cases", "devices", "architecture"]
    of: str
    """A target or a program."""
    before: str
    after: str


class DiffSide(Value):
    name: str
    labels: dict[str, str] = {}
    is_finished: bool = True
    is_cancelled: bool = False


class DiffContext(Value):
    """All of a diff but its changes."""

    before: str
    after: str
    """The jobs' ids."""
    before_job: DiffSide
    after_job: DiffSide
    compared: int
    """How many cases have a result in both."""
    still_failing: int
    """How many of those fail in both, in the same way."""
    differences: list[Difference]
    unchecked: list[Unchecked]
    times: list[TimedCase]
    """Of each case that was timed on both sides, whether or not its time changed."""
    retimed_by: str | None = None
    """The job that timed the doubtful cases again."""
    notes: list[str] = []

    @property
    def doubtful(self) -> list[TimedCase]:
        return [each for each in self.times if each.comparison.verdict is Speed.INCONCLUSIVE]


class Diff(DiffContext):
    """What changed between two jobs. See docs/changes.md."""

    format: int = 1
    changes: list[Change]
    """What matters most comes first."""

    def of_kind(self, kind: str) -> list[Change]:
        return [change for change in self.changes if change.kind == kind]

    def caveats(self, fail_on: Collection[str]) -> list[str]:
        """What those kinds ask for, and could not be checked."""
        if ChangeKind.SLOWER not in fail_on:
            return []
        if not self.times:
            return ["No case was timed in both jobs, so no slowdown could be seen."]
        return ["A slowdown may hide among the times that are in doubt."] * bool(self.doubtful)

    def exit_status(self, fail_on: FailOn = "broke") -> int:
        """1 for a change of those kinds, 4 for an unfinished job, 3 if one may be hidden."""
        kinds = kinds_to_fail_on(fail_on or "none")
        if any(change.is_among(kinds) for change in self.changes):
            return 1
        if not (self.before_job.is_finished and self.after_job.is_finished):
            return 4
        may_hide = any(each.may_hide_a_change for each in self.unchecked)
        return 3 if may_hide or self.after_job.is_cancelled else 0


class Gate(Value):
    """The verdict on a job that was held against a baseline."""

    fail_on: list[str]
    exit_status: int
    message: str
    baseline: DiffContext | None = None
    """None if there was none, so that the job was judged by itself."""
