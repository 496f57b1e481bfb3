"""The files that a job's report can be written as. A new one is a module and a line here."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ireefleet_jobs.results.evidence import Evidence
from ireefleet_jobs.results.report import Report, Span


@dataclass(frozen=True)
class ReportFormat:
    title: str
    suffix: str
    writer: str
    """`MODULE:FUNCTION`, which is imported only when it is wanted."""
    is_detailed: bool = False
    """It also shows the timeline and the evidence, which are fetched only then."""

    def write(
        self,
        report: Report,
        timeline: Callable[[], Sequence[Span]],
        evidence: Callable[[], Sequence[Evidence]] = tuple,
    ) -> bytes:
        writer = pkgutil.resolve_name(f"{__package__}.{self.writer}")
        details = (timeline(), evidence()) if self.is_detailed else ()
        return str(writer(report, *details)).encode()


FORMATS = {
    "html": ReportFormat("Report to mail (HTML)", "html", "html:html_report", is_detailed=True),
    "junit": ReportFormat("JUnit", "xml", "junit:junit_xml"),
    "markdown": ReportFormat("Markdown", "md", "markdown:markdown"),
    "csv": ReportFormat("CSV", "csv", "spreadsheet:csv_table"),
}
