"""A diff for a terminal or a pipe."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from ireefleet.reports import diff_wording as words
from ireefleet_jobs.base.text import counted, printable
from ireefleet_jobs.results.changes import ChangeKind, Diff
from ireefleet_jobs.results.report import Report

_MOST_LINES, _MOST_OF_A_CAUSE = 30, 8
_GOOD = (ChangeKind.FIXED, ChangeKind.FASTER)
_BAD = (ChangeKind.FAILING_WORSE, ChangeKind.NO_LONGER_CHECKED, ChangeKind.SLOWER)


def render_diff(diff: Diff, *, has_a_store: bool = True) -> Iterator[Text]:
    """Without a store, it names no command that would need one."""
    yield _line(f"Before: {words.side_words(diff.before, diff.before_job)}")
    yield _line(f"After:  {words.side_words(diff.after, diff.after_job)}")
    yield from _broken(diff, has_a_store)
    for section, rows in words.sections(diff):
        if rows:
            colour = "red" if section in _BAD else "green" if section in _GOOD else "yellow"
            yield Text()
            yield Text(f"{words.title_of(section)}: {len(rows):,}", f"bold {colour}")
            most = len(rows) if section == ChangeKind.REMOVED else _MOST_LINES
            yield from _listed([f"{label}: {detail}" for label, detail in rows], most)
    if diff.doubtful and has_a_store:
        yield _line(f"  {words.advice_on_doubts(diff)}", "dim")
    if differences := list(words.difference_lines(diff.differences)):
        yield from (Text(), Text("Between the jobs", "bold"), *_listed(differences, _MOST_LINES))
    yield Text()
    yield from (_line(note, "yellow") for note in diff.notes)
    yield _line(words.tally_of_changes(diff), "bold")


def render_gate(report: Report, *, has_a_store: bool = True) -> Iterator[Text]:
    if report.gate:
        if diff := report.diff:
            yield Text()
            yield from render_diff(diff, has_a_store=has_a_store)
        yield _line(report.gate.message, "bold red" if report.gate.exit_status else "bold green")


def _broken(diff: Diff, has_a_store: bool) -> Iterator[Text]:
    if groups := words.broken_groups(diff.changes):
        yield Text()
        yield Text(f"Broke: {sum(len(group.changes) for group in groups):,}", "bold red")
    for group in groups[:_MOST_LINES]:
        yield _line(f"  {group.title}", "red")
        first, *others = group.changes
        lines = [f"{first.label}: {first.detail}", *(change.label for change in others)]
        yield from _listed(lines, _MOST_OF_A_CAUSE, indent=4)
        if has_a_store:
            yield _line(f"    To find the operation at fault: {group.explain_command}", "dim")
    if len(groups) > _MOST_LINES:
        yield Text(f"  and {counted(len(groups) - _MOST_LINES, 'more cause')}; see --json", "dim")


def _listed(lines: Sequence[str], most: int, indent: int = 2) -> Iterator[Text]:
    yield from (_line(" " * indent + line) for line in lines[:most])
    if len(lines) > most:
        yield Text(f"{' ' * indent}and {len(lines) - most:,} more; --json lists them all", "dim")


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
