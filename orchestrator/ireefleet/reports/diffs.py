"""The sections and the words of a diff, which every format shares, and their form in a terminal."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from ireefleet.reports.printing import Line
from ireefleet_jobs.base.text import counted
from ireefleet_jobs.changes.diffing import ratio_words
from ireefleet_jobs.results.causes import in_words
from ireefleet_jobs.results.changes import (
    Change,
    ChangeKind,
    Diff,
    Difference,
    DiffSide,
    KnownFailure,
    PairedCase,
    Speed,
    TimedCase,
    Unchecked,
)
from ireefleet_jobs.results.report import Report
from ireefleet_jobs.spec.labels import show_labels

_TITLES = {
    ChangeKind.LARGER: "Larger modules",
    ChangeKind.SMALLER: "Smaller modules",
    ChangeKind.DISPATCHES: "Another number of dispatches",
    "unchecked": "Could not be compared",
    "doubtful": "Times in doubt",
    "known": "Known failures",
}
_MOST_NAMED = 5
_MOST_CAUSES = 30
_MOST_OF_A_CAUSE = 8
_MOST_LISTED = 50
_MOST_REMOVED = 5000
"""GitHub drops a summary of over 1 MiB."""
_COLOURS: dict[str, str] = {
    **dict.fromkeys((ChangeKind.FIXED, ChangeKind.FASTER), "green"),
    **dict.fromkeys((ChangeKind.BROKE, ChangeKind.FAILING_WORSE), "red"),
    **dict.fromkeys((ChangeKind.NO_LONGER_CHECKED, ChangeKind.SLOWER), "red"),
}
_MOST_DIFFERENCES = 30


@dataclass(frozen=True)
class Section:
    """One part of a diff, as every format shows it. What broke has one for each cause."""

    key: str
    """A kind of change, or `unchecked`, `known` or `doubtful`."""
    cases: Sequence[PairedCase]
    cause: str = ""
    advice: str = ""
    """The next step, for a reader who has the store."""

    @property
    def title(self) -> str:
        return f"{title_of(self.key)} with {self.cause}" if self.cause else title_of(self.key)

    @property
    def rows(self) -> list[tuple[str, str]]:
        return [(each.label, detail_of(each)) for each in self.cases]

    @property
    def most_rows(self) -> int:
        """How many a summary lists. Nothing else would show which cases are gone."""
        if self.key == ChangeKind.REMOVED:
            return _MOST_REMOVED
        return _MOST_OF_A_CAUSE if self.cause else _MOST_LISTED


def sections(diff: Diff) -> Iterator[Section]:
    """Yield the parts of a diff that have a case, with what matters most first."""
    broke = diff.of_kind(ChangeKind.BROKE)
    causes = [list(group) for _, group in groupby(broke, lambda each: (each.now, each.cause))]
    for group in causes[:_MOST_CAUSES]:
        first = group[0]
        cause = f"{first.now}: {in_words(first.cause)}" if first.cause else str(first.now)
        advice = f"To find the operation at fault: ireefleet explain {first.after}"
        yield Section(ChangeKind.BROKE, group, cause, advice)
    if rest := [change for group in causes[_MOST_CAUSES:] for change in group]:
        yield Section(ChangeKind.BROKE, rest, counted(len(causes) - _MOST_CAUSES, "other cause"))
    for kind, changes in groupby(diff.changes, lambda change: change.kind):
        if kind is not ChangeKind.BROKE:
            yield Section(kind, list(changes))
    if diff.unchecked:
        yield Section("unchecked", diff.unchecked)
    if diff.known:
        yield Section("known", diff.known)
    if diff.doubtful:
        yield Section("doubtful", diff.doubtful, advice=_advice_on_doubts(diff))


def title_of(section: str) -> str:
    return _TITLES.get(section, section.replace("-", " ").capitalize())


def detail_of(case: PairedCase) -> str:
    if isinstance(case, TimedCase):
        part = f"for {case.part}, " if case.part else ""
        return f"{part}{ratio_words(case.comparison)}. {case.comparison.note}".strip()
    if isinstance(case, KnownFailure):
        day = f" of {case.since.at:%Y-%m-%d}" if case.since.at else ""
        return f"{case.now}, in {counted(case.since.jobs, 'job')} since job {case.since.job}{day}"
    assert isinstance(case, Change | Unchecked)
    return case.detail


def side_words(job_id: str, side: DiffSide) -> str:
    return f"job {job_id} ({side.name}) {show_labels(side.labels)}".rstrip()


def _count_cases(times: Iterable[TimedCase]) -> int:
    """A case that generates text has two times."""
    return len({(each.label, each.before, each.after) for each in times})


def tally_of_changes(diff: Diff) -> str:
    """Word a tally, such as `1 broke, 2 added. Of 9 cases in both, 3 fail as before.`"""
    failing = sum(change.is_unexpected_failure for change in diff.of_kind(ChangeKind.ADDED))
    names = {ChangeKind.ADDED: f"added ({failing:,} failing)" if failing else "added"}
    names[ChangeKind.DISPATCHES] = "with other dispatches"
    kinds = Counter(change.kind for change in diff.changes)
    parts = [f"{count:,} {names.get(kind, kind)}" for kind, count in kinds.items()]
    is_whole = diff.is_finished and not diff.unchecked and not diff.doubtful
    sentences = [", ".join(parts) or ("No result changed" if is_whole else "No change was found")]
    sentences.append(f"The jobs share {counted(diff.compared, 'case')}")
    if diff.still_failing:
        verb = "fails" if diff.still_failing == 1 else "fail"
        sentences[-1] += f", of which {diff.still_failing:,} {verb} as before"
    if diff.unchecked:
        sentences.append(f"{counted(len(diff.unchecked), 'case')} could not be compared")
    others = (each for each in diff.times if each.comparison.verdict is not Speed.SAME)
    if same := _count_cases(diff.times) - _count_cases(others):
        sentences.append(f"The time is the same for {counted(same, 'case')}")
    if diff.doubtful:
        sentences.append(f"The time is in doubt for {counted(_count_cases(diff.doubtful), 'case')}")
    return ". ".join(sentences) + "."


def difference_lines(differences: Sequence[Difference]) -> Iterator[str]:
    """What is alike for several programs or targets is said once."""
    alike: dict[tuple[str, str, str], list[str]] = {}
    for each in differences:
        is_a_digest = each.what in ("sources", "cases")
        key = (each.what, "", "") if is_a_digest else (each.what, each.before, each.after)
        alike.setdefault(key, []).append(each.of)
    for (what, before, after), names in alike.items():
        named = ", ".join(names[:_MOST_NAMED])
        if len(names) > _MOST_NAMED:
            named += f" and {len(names) - _MOST_NAMED:,} more"
        if what == "sources":
            yield f"The source of {named} changed."
        elif what == "cases":
            yield f"The inputs, expected outputs or tolerances of {named} changed."
        elif what == "flags":
            parts = (before and f"lost {before}", after and f"gained {after}")
            yield f"The flags of {named} {' and '.join(filter(None, parts))}"
        else:
            yield f"The {what} of {named} changed from {before} to {after}."


def _advice_on_doubts(diff: Diff) -> str:
    if diff.retimed_by:
        return "Give them a larger --budget, or time them with --threads 1 or on a quieter machine."
    return f"To settle them: ireefleet diff {diff.before} {diff.after} --retime"


def render_diff(diff: Diff, *, has_a_store: bool = True) -> Iterator[Line]:
    """Render a diff. Without a store, it names no command that would need one."""
    yield Line(f"Before: {side_words(diff.before, diff.before_job)}")
    yield Line(f"After:  {side_words(diff.after, diff.after_job)}")
    for section in sections(diff):
        colour = _COLOURS.get(section.key, "yellow")
        yield Line(f"\n{section.title} ({len(section.cases):,})", f"bold {colour}")
        yield from _listed([": ".join(row) for row in section.rows], section.most_rows)
        if section.advice and has_a_store:
            yield Line(f"  {section.advice}", "dim")
    if differences := list(difference_lines(diff.differences)):
        yield Line("\nBetween the jobs", "bold")
        yield from _listed(differences, _MOST_DIFFERENCES)
    yield Line()
    yield from (Line(note, "yellow") for note in diff.notes)
    yield Line(tally_of_changes(diff), "bold")


def render_gate(report: Report, *, has_a_store: bool = True) -> Iterator[Line]:
    if report.gate:
        if diff := report.diff:
            yield Line()
            yield from render_diff(diff, has_a_store=has_a_store)
        yield Line(report.gate.message, "bold red" if report.gate.exit_status else "bold green")


def _listed(lines: Sequence[str], most: int) -> Iterator[Line]:
    yield from (Line(f"  {line}") for line in lines[:most])
    if len(lines) > most:
        yield Line(f"  and {len(lines) - most:,} more; --json lists them all", "dim")
