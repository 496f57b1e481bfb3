"""A report as Markdown, short enough for a CI summary."""

import re
from collections.abc import Iterable, Iterator, Sequence

from ireefleet.reports.wording import (
    needs_attention,
    tally_of,
    time_of,
    trends_of,
    urgency,
    verdict_of,
)
from ireefleet_jobs.base.text import printable, shorten
from ireefleet_jobs.results.report import Report
from ireefleet_jobs.timing.speeds import comparison_of

_MOST_ROWS = 100


def markdown(report: Report) -> str:
    results = report.results
    columns = {
        result.column: [r for r in results if r.column == result.column]
        for result in {r.column: r for r in results}.values()
    }
    notable = sorted(filter(needs_attention, results), key=urgency)
    blocks = [
        f"## {_text(report.name)}: {report.state}",
        *_summary(report),
        *_table(
            "", ("Target", "Results"), [(name, tally_of(own)) for name, own in columns.items()]
        ),
        *_table(
            "Unexpected or changed",
            ("Case", "Outcome", "Owner", "Message"),
            [
                (r.label, verdict_of(r), r.owner or "", r.message.partition("\n")[0])
                for r in notable
            ],
        ),
        *_table(
            "Failures by cause",
            ("Count", "Unexpected", "Step", "Cause"),
            [(str(g.count), str(g.unexpected), g.step, g.cause) for g in report.groups],
        ),
        *_table(
            "Timing",
            ("Case", "Median", "Compared"),
            [(r.label, time_of(r.timing), comparison_of(r)) for r in results if r.timing],
        ),
    ]
    return "\n\n".join(blocks) + "\n"


def _summary(report: Report) -> list[str]:
    if report.conclusion:
        return [f"Job `{report.job}`.", *map(_text, report.conclusion.text.splitlines())]
    return [f"Job `{report.job}`: {tally_of(report.results)}. {trends_of(report.results)}".strip()]


def _table(title: str, headings: Sequence[str], rows: Sequence[Iterable[str]]) -> Iterator[str]:
    if rows and title:
        yield f"### {title}"
    if rows:
        lines = [headings, ["---"] * len(headings), *(map(_text, row) for row in rows[:_MOST_ROWS])]
        yield "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    if len(rows) > _MOST_ROWS:
        yield f"And {len(rows) - _MOST_ROWS:,} more."


def _text(text: str) -> str:
    """As entities, which no dialect reads as markup, a mention or the end of a cell."""
    line = " ".join(printable(shorten(text, 300)).split())
    marks = r"[\\`*\[\]<>|&~$!#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    return re.sub(marks, lambda mark: f"&#{ord(mark[0])};", line)
