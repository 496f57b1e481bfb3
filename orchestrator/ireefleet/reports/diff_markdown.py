"""A diff as Markdown, for the summary of a step in CI."""

from collections.abc import Iterator

from ireefleet.reports import diff_wording as words
from ireefleet.reports.markdown_text import MOST_ROWS, plain, table
from ireefleet_jobs.base.text import counted
from ireefleet_jobs.results.changes import ChangeKind, Diff

_MOST_CAUSES, _MOST_OF_A_CAUSE = 30, 10
_MOST_REMOVED = 5000
"""GitHub drops a summary of over 1 MiB."""


def diff_markdown(diff: Diff, *, has_a_store: bool = True) -> str:
    return "\n\n".join(["## What changed", *diff_blocks(diff, has_a_store=has_a_store)]) + "\n"


def diff_blocks(diff: Diff, *, has_a_store: bool = True) -> Iterator[str]:
    yield f"**{plain(words.tally_of_changes(diff))}**"
    yield (
        f"- Before: {plain(words.side_words(diff.before, diff.before_job))}\n"
        f"- After: {plain(words.side_words(diff.after, diff.after_job))}"
    )
    yield from map(plain, diff.notes)
    yield from _broken(diff, has_a_store)
    for section, rows in words.sections(diff):
        most = _MOST_REMOVED if section == ChangeKind.REMOVED else MOST_ROWS
        yield from table(words.title_of(section), ("Case", "Detail"), rows, most)
    if diff.doubtful and has_a_store:
        yield plain(words.advice_on_doubts(diff))
    if differences := list(words.difference_lines(diff.differences)):
        yield "### Between the jobs"
        yield "\n".join(f"- {plain(line)}" for line in differences[:MOST_ROWS])


def _broken(diff: Diff, has_a_store: bool) -> Iterator[str]:
    if groups := words.broken_groups(diff.changes):
        yield "### Broke"
    for group in groups[:_MOST_CAUSES]:
        yield f"**{plain(group.title)}**"
        rows = [(change.label, change.detail) for change in group.changes]
        yield from table("", ("Case", "Change"), rows, _MOST_OF_A_CAUSE)
        if has_a_store and str(group.changes[0].after).isalnum():
            yield f"To find the operation at fault: `{group.explain_command}`"
    if len(groups) > _MOST_CAUSES:
        yield f"And {counted(len(groups) - _MOST_CAUSES, 'more cause')}."
