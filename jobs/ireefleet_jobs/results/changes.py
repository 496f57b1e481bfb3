"""What changed between two jobs or two times. The JSON form of these values is a public format."""

from collections import Counter
from collections.abc import Collection, Iterable
from datetime import datetime
from enum import StrEnum
from typing import Literal

from ireefleet_jobs.base.errors import RequestError, suggest
from ireefleet_jobs.base.text import counted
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
    first_token: "Comparison | None" = None
    """Of cases that generate text, whose own ratio is that of each later token."""


class ChangeKind(StrEnum):
    """The kinds of change, in the order in which they matter."""

    BROKE = "broke"
    FAILING_WORSE = "failing-worse"
    NO_LONGER_CHECKED = "no-longer-checked"
    SLOWER = "slower"
    COMPILES_SLOWER = "compiles-slower"
    COMPILES_IN_MORE_MEMORY = "compiles-in-more-memory"
    MORE_MEMORY = "more-memory"
    LOADS_SLOWER = "loads-slower"
    REMOVED = "removed"
    ADDED = "added"
    DIFFERENT = "different"
    FIXED = "fixed"
    FASTER = "faster"
    COMPILES_FASTER = "compiles-faster"
    COMPILES_IN_LESS_MEMORY = "compiles-in-less-memory"
    LESS_MEMORY = "less-memory"
    LOADS_FASTER = "loads-faster"
    LARGER = "larger"
    SMALLER = "smaller"
    DISPATCHES = "dispatches"


# These words for `fail_on` are no kinds.
ADDED_FAILING = "added-failing"
MOSTLY_REMOVED = "mostly-removed"
WORSE = "worse"
_NONE = "none"

_WORSE_VERDICTS = (ChangeKind.FAILING_WORSE, ChangeKind.NO_LONGER_CHECKED)
_HIGHER_COSTS = (
    ChangeKind.COMPILES_SLOWER,
    ChangeKind.COMPILES_IN_MORE_MEMORY,
    ChangeKind.MORE_MEMORY,
    ChangeKind.LOADS_SLOWER,
)
_DOUBLED = 1.9
"""A little under 2, since each measure includes a small part that never grows."""
FailOn = str | Iterable[str]


def kinds_to_fail_on(given: FailOn) -> list[str]:
    """Read the kinds that fail a gate from words, or from text such as `broke,slower`."""
    text = given if isinstance(given, str) else ",".join(given)
    words = text.lower().replace(",", " ").split()
    known = [WORSE, *ChangeKind, ADDED_FAILING, MOSTLY_REMOVED, _NONE]
    for word in words or [""]:
        if word not in known:
            raise RequestError(f"{word!r} is no kind of change to fail on. {suggest(word, known)}")
    return [word for word in dict.fromkeys(words) if word != _NONE]


class Onset(Value):
    """The job since which a case has failed without a break."""

    job: str
    at: datetime | None = None
    """When that job was submitted."""
    jobs: int = 1
    """In how many jobs it has failed since, counting that one and the latest."""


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
    ratio: float | None = None
    """Of a cost: the later one over the earlier."""

    @property
    def word(self) -> str:
        """Give its kind, or `added-failing` for an added case that fails and is not listed so."""
        is_added_failing = self.kind is ChangeKind.ADDED and self.is_unexpected_failure
        return ADDED_FAILING if is_added_failing else self.kind.value

    def is_among(self, kinds: Collection[str]) -> bool:
        """Whether it fails a gate that fails on these."""
        if self.kind in kinds or self.word in kinds:
            return True
        if self.kind in _WORSE_VERDICTS:
            return WORSE in kinds or ChangeKind.DIFFERENT in kinds
        has_doubled = self.kind in _HIGHER_COSTS and (self.ratio or 0) >= _DOUBLED
        return WORSE in kinds and (has_doubled or self.word in (ChangeKind.BROKE, ADDED_FAILING))


class KnownFailure(PairedCase):
    """A case that fails in both jobs, in the same way."""

    now: str
    cause: str | None
    since: Onset


class Unchecked(PairedCase):
    """A case of which the two jobs cannot say whether it changed."""

    detail: str
    may_hide_a_change: bool
    """The later job gave no verdict, or it fails where the earlier one gave none."""


class TimedCase(PairedCase):
    before_ms: float
    after_ms: float
    comparison: Comparison
    may_be_slower: bool = False
    """Its code changed, and its times neither show a slowdown nor rule one out."""
    part: str = ""
    """What the times are of, in a case that generates text: `a token` or `the first token`."""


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
    """Everything in a diff but its changes."""

    before: str
    after: str
    """The jobs' ids."""
    before_job: DiffSide
    after_job: DiffSide
    compared: int
    """How many cases have a result in both."""
    still_failing: int
    """How many of those fail in both, in the same way."""
    known: list[KnownFailure] = []
    """Those cases, with the latest to break first."""
    is_mostly_removed: bool = False
    """Over half of the earlier job's cases are gone."""
    measured: list[ChangeKind] = []
    """The kinds of higher cost that could have been seen, since both jobs have such figures."""
    outputs_not_kept: int = 0
    """How many cases passed in both with other code or inputs, and lack outputs to compare."""
    differences: list[Difference]
    unchecked: list[Unchecked]
    times: list[TimedCase]
    """Of each case that was timed on both sides, whether or not its time changed."""
    retimed_by: str | None = None
    """The job that timed the doubtful cases again."""
    notes: list[str] = []

    @property
    def is_finished(self) -> bool:
        return self.before_job.is_finished and self.after_job.is_finished

    @property
    def doubtful(self) -> list[TimedCase]:
        return [each for each in self.times if each.comparison.verdict is Speed.INCONCLUSIVE]


class Diff(DiffContext):
    """What changed between two jobs. See docs/how-to/changes.md."""

    format: int = 1
    changes: list[Change]
    """What matters most comes first."""

    def of_kind(self, kind: str) -> list[Change]:
        return [change for change in self.changes if change.kind == kind]

    def objections(self, fail_on: Collection[str]) -> Counter[str]:
        """Count the changes that fail a gate, by their words."""
        found = Counter(change.word for change in self.changes if change.is_among(fail_on))
        if self.is_mostly_removed and (WORSE in fail_on or MOSTLY_REMOVED in fail_on):
            found[MOSTLY_REMOVED] = len(self.of_kind(ChangeKind.REMOVED))
        return found

    def caveats(self, fail_on: Collection[str]) -> list[str]:
        """Say what a gate that fails on these kinds is asked to judge, and cannot."""
        found = []
        if hidden := sum(each.may_hide_a_change for each in self.unchecked):
            found.append(f"{counted(hidden, 'case')} could not be checked.")
        if self.after_job.is_cancelled:
            found.append("The job was cancelled.")
        if fail_on and not self.compared:
            found.append("The jobs have no case in common.")
        for kind in _HIGHER_COSTS:
            if kind in fail_on and kind not in self.measured:
                found.append(f"The jobs have no like figures that could show {kind}.")
        if ChangeKind.DIFFERENT in fail_on and self.outputs_not_kept:
            found.append(
                f"The outputs of {counted(self.outputs_not_kept, 'case')} may differ, and were not "
                "kept. Run both jobs with --keep-outputs."
            )
        if ChangeKind.SLOWER in fail_on and not self.times:
            found.append("No case was timed in both jobs, so no slowdown could be seen.")
        if ChangeKind.SLOWER in fail_on and any(each.may_be_slower for each in self.times):
            advice = "Raise --budget." if self.retimed_by else "Add --retime."
            found.append(f"A slowdown may hide among the times that are in doubt. {advice}")
        return found

    def exit_status(self, fail_on: FailOn = WORSE) -> int:
        """1 for a change of those kinds, 4 for an unfinished job, 3 if one may be hidden."""
        kinds = kinds_to_fail_on(fail_on or _NONE)
        if self.objections(kinds):
            return 1
        if not self.is_finished:
            return 4
        return 3 if self.caveats(kinds) else 0


class Gate(Value):
    """The verdict on a job that was held against a baseline."""

    fail_on: list[str]
    exit_status: int
    message: str
    baseline: DiffContext | None = None
    """None if there was none, so that the job was judged by itself."""
    excuses_failures: bool = True
    """False if the baseline is not to be trusted, so that any unexpected result fails the job."""


class GateRecord(Value):
    """What a gate adds to a report. The store keeps a job's latest, for its page."""

    gate: Gate
    changes: list[Change] | None
