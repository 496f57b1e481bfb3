"""The files that a job's report can be written as. A new one is a module and a line here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module

from ireefleet_jobs.results.report import Report, Span


@dataclass(frozen=True)
class ReportFormat:
    title: str
    suffix: str
    writer: str
    """`MODULE:FUNCTION`, which is imported only when it is wanted."""
    has_timeline: bool = False

    def write(self, report: Report, timeline: Callable[[], Sequence[Span]]) -> bytes:
        module, _, function = self.writer.partition(":")
        writer = getattr(import_module(f"{__package__}.{module}"), function)
        return str(writer(report, timeline()) if self.has_timeline else writer(report)).encode()


FORMATS = {
    "html": ReportFormat("Report to mail (HTML)", "html", "html:html_report", has_timeline=True),
    "junit": ReportFormat("JUnit", "xml", "junit:junit_xml"),
    "markdown": ReportFormat("Markdown", "md", "markdown:markdown"),
    "csv": ReportFormat("CSV", "csv", "spreadsheet:csv_table"),
}
