"""The words of a diff, which the terminal, Markdown and the pages share."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from ireefleet_jobs.base.text import counted
from ireefleet_jobs.changes.diffing import ratio_words
from ireefleet_jobs.results.changes import (
    Change,
    ChangeKind,
    Diff,
    Difference,
    DiffSide,
    KnownFailure,
    TimedCase,
    Unchecked,
)
from ireefleet_jobs.results.speed import Speed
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


@dataclass(frozen=True)
class BrokenGroup:
    """Cases that broke with one cause."""

    title: str
    changes: list[Change]

    @property
    def explain_command(self) -> str:
        return f"ireefleet explain {self.changes[0].after}"


def broken_groups(changes: Sequence[Change]) -> list[BrokenGroup]:
    broke = (change for change in changes if change.kind is ChangeKind.BROKE)
    return [
        BrokenGroup(f"{now}: {cause}" if cause else str(now), list(group))
        for (now, cause), group in groupby(broke, lambda change: (change.now, change.cause))
    ]


def other_kinds(changes: Sequence[Change]) -> list[tuple[ChangeKind, list[Change]]]:
    by_kind = groupby(changes, lambda change: change.kind)
    return [(kind, list(group)) for kind, group in by_kind if kind is not ChangeKind.BROKE]


def title_of(section: str) -> str:
    return _TITLES.get(section, section.replace("-", " ").capitalize())


def sections(diff: Diff) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    """Yield each part of a diff but what broke, with a label and a detail for each case."""
    for kind, changes in other_kinds(diff.changes):
        yield kind, [(change.label, change.detail) for change in changes]
    yield "unchecked", [(each.label, detail_of(each)) for each in diff.unchecked]
    yield "known", [(each.label, detail_of(each)) for each in diff.known]
    yield "doubtful", [(each.label, doubt_words(each)) for each in diff.doubtful]


def detail_of(case: Unchecked | KnownFailure) -> str:
    if isinstance(case, Unchecked):
        return case.detail
    day = f" of {case.since.at:%Y-%m-%d}" if case.since.at else ""
    return f"{case.now}, in {counted(case.since.jobs, 'job')} since job {case.since.job}{day}"


def side_words(job_id: str, side: DiffSide) -> str:
    return f"job {job_id} ({side.name}) {show_labels(side.labels)}".rstrip()


def tally_of_changes(diff: Diff) -> str:
    """Such as `1 broke, 2 added (1 failing). Of 9 cases in both, 3 fail as before.`"""
    failing = sum(change.is_unexpected_failure for change in diff.of_kind(ChangeKind.ADDED))
    names = {ChangeKind.ADDED: f"added ({failing:,} failing)" if failing else "added"}
    names[ChangeKind.DISPATCHES] = "with other dispatches"
    kinds = Counter(change.kind for change in diff.changes)
    parts = [f"{count:,} {names.get(kind, kind)}" for kind, count in kinds.items()]
    is_whole = diff.is_finished and not diff.unchecked and not diff.doubtful
    sentences = [", ".join(parts) or ("Nothing changed" if is_whole else "No change was found")]
    sentences.append(f"The jobs share {counted(diff.compared, 'case')}")
    if diff.still_failing:
        verb = "fails" if diff.still_failing == 1 else "fail"
        sentences[-1] += f", of which {diff.still_failing:,} {verb} as before"
    if diff.unchecked:
        sentences.append(f"{counted(len(diff.unchecked), 'case')} could not be compared")
    if same := sum(each.comparison.verdict is Speed.SAME for each in diff.times):
        sentences.append(f"The time is the same for {counted(same, 'case')}")
    if diff.doubtful:
        sentences.append(f"The time is in doubt for {counted(len(diff.doubtful), 'case')}")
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
        named += f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
        if what == "sources":
            yield f"The source of {named} changed."
        elif what == "cases":
            yield f"The inputs, expected outputs or tolerances of {named} changed."
        elif what == "flags":
            parts = (before and f"lost {before}", after and f"gained {after}")
            yield f"The flags of {named} {' and '.join(filter(None, parts))}"
        else:
            yield f"The {what} of {named} changed from {before} to {after}."


def doubt_words(timed: TimedCase) -> str:
    return f"{ratio_words(timed.comparison)}. {timed.comparison.note}".strip()


def advice_on_doubts(diff: Diff) -> str:
    if diff.retimed_by:
        return "Give them a larger --budget, or time them with --threads 1 or on a quieter machine."
    return f"To settle them: ireefleet diff {diff.before} {diff.after} --retime"
