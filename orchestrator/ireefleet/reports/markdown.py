"""A report as Markdown, short enough for a CI summary."""

from collections.abc import Iterator

from ireefleet.reports.diff_markdown import diff_blocks
from ireefleet.reports.markdown_text import plain, table
from ireefleet.reports.wording import (
    needs_attention,
    tally_of,
    time_of,
    trends_of,
    urgency,
    verdict_of,
)
from ireefleet_jobs.results.report import Report
from ireefleet_jobs.timing.speeds import comparison_of


def markdown(report: Report) -> str:
    results = report.results
    columns = {
        result.column: [r for r in results if r.column == result.column]
        for result in {r.column: r for r in results}.values()
    }
    notable = sorted(filter(needs_attention, results), key=urgency)
    blocks = [
        *_gate(report),
        "## The job by itself" if report.diff else f"## {plain(report.name)}: {report.state}",
        *_summary(report),
        *table("", ("Target", "Results"), [(name, tally_of(own)) for name, own in columns.items()]),
        *table(
            "Unexpected or changed",
            ("Case", "Outcome", "Owner", "Message"),
            [
                (r.label, verdict_of(r), r.owner or "", r.message.partition("\n")[0])
                for r in notable
            ],
        ),
        *table(
            "Failures by cause",
            ("Count", "Unexpected", "Step", "Cause"),
            [(str(g.count), str(g.unexpected), g.step, g.cause) for g in report.groups],
        ),
        *table(
            "Timing",
            ("Case", "Median", "Compared"),
            [(r.label, time_of(r.timing), comparison_of(r)) for r in results if r.timing],
        ),
    ]
    return "\n\n".join(blocks) + "\n"


def _summary(report: Report) -> list[str]:
    if report.conclusion:
        return [f"Job `{report.job}`.", *map(plain, report.conclusion.text.splitlines())]
    return [f"Job `{report.job}`: {tally_of(report.results)}. {trends_of(report)}".strip()]


def _gate(report: Report) -> Iterator[str]:
    """It comes first, since it is the verdict."""
    if report.gate:
        yield f"## {plain(report.name)}: what changed"
        yield plain(report.gate.message)
    if diff := report.diff:
        yield from diff_blocks(diff)
