"""A job that is too large to list in a terminal: what is unexpected, by cause, and what to run."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from ireefleet.reports.wording import owner_of
from ireefleet_jobs.base.outcomes import FINE, Outcome, is_failure
from ireefleet_jobs.base.text import counted, printable, shorten
from ireefleet_jobs.results.report import Report, Result

_MOST_CAUSES, _MOST_EXAMPLES = 8, 2


def unexpected_by_cause(results: Sequence[Result]) -> Iterator[Text]:
    groups = _groups(results)
    for title, members in groups[:_MOST_CAUSES]:
        yield Text(printable(f"{len(members):,} × {title}"), "bold red")
        for each in members[:_MOST_EXAMPLES]:
            yield Text(printable(f"  {each.id}  {each.label}"))
        if members[0].outcome == Outcome.MISMATCH:  # Its cause has none of the values.
            first_line = shorten(members[0].message.partition("\n")[0], 200)
            yield Text(printable(f"  The first: {first_line}"), "dim")
        if len(members) > _MOST_EXAMPLES:
            yield Text(f"  and {len(members) - _MOST_EXAMPLES:,} more", "dim")
        yield Text()
    if rest := groups[_MOST_CAUSES:]:
        count = counted(sum(len(members) for _, members in rest), "unexpected result")
        yield Text(f"And {count} with {counted(len(rest), 'other cause')}.\n", "red")


def warnings_in_brief(results: Sequence[Result]) -> Iterator[Text]:
    if warned := [result for result in results if result.warnings]:
        example = shorten(f"{warned[0].label}: {warned[0].warnings[0]}", 300)
        said = f"Warnings on {counted(len(warned), 'result')}, such as {example}\n"
        yield Text(printable(said), "yellow")


def next_commands(report: Report, *, has_a_store: bool) -> Iterator[Text]:
    unexpected = [result for result in report.results if not result.as_expected]
    if not has_a_store:
        yield Text("For every result, write a page with --html FILE.", "dim")
        return
    if any(is_failure(result.outcome) for result in unexpected):
        yield Text(f"To find the operations at fault: ireefleet explain {report.job}", "dim")
    elif any(result.outcome not in FINE for result in unexpected):
        yield Text(f"To run what is missing: ireefleet retry {report.job} --wait", "dim")
    yield Text(
        f"For every result, pipe this, or: ireefleet show {report.job} --html report.html", "dim"
    )


def _groups(results: Sequence[Result]) -> list[tuple[str, list[Result]]]:
    """The largest first."""
    groups: dict[str, list[Result]] = {}
    for result in (result for result in results if not result.as_expected):
        groups.setdefault(_title(result), []).append(result)
    return sorted(groups.items(), key=lambda group: -len(group[1]))


def _title(result: Result) -> str:
    if result.outcome in FINE:
        return f"{result.outcome}, though listed as failing. --update-expected mends the lists."
    if result.outcome == Outcome.CANCELLED:
        return result.outcome
    whose = f" ({owner_of(result)})" if result.owner not in (None, "program") else ""
    if is_failure(result.outcome):
        return f"{result.outcome} at {result.step}{whose}: {result.cause}"
    return f"{result.outcome}{whose}: {shorten(result.message.partition(chr(10))[0], 200)}"
