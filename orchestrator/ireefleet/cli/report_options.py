"""Where a job's results go besides the terminal: options of `run`, `wait` and `show`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ireefleet.cli.options import Json

if TYPE_CHECKING:
    from ireefleet_jobs.results.report import Report

File = Path | None
FailIfFlaky = Annotated[
    bool,
    typer.Option(
        "--fail-if-flaky", help="Exit with 1 if a case both passed and failed with nothing changed."
    ),
]


def status_of(report: "Report", fail_if_flaky: bool) -> int:
    is_flaky = fail_if_flaky and any(result.is_flaky for result in report.results)
    return report.exit_status or int(is_flaky)


@dataclass(frozen=True)
class Destinations:
    json: File = None
    out: File = None
    files: dict[str, Path] = field(default_factory=dict)
    """By the name of their format."""


def destinations_from_options(
    json: Json = None,
    html: Annotated[
        File,
        typer.Option(metavar="FILE", help="Write the report as one web page, with the evidence."),
    ] = None,
    junit: Annotated[File, typer.Option(metavar="FILE", help="Write JUnit XML.")] = None,
    markdown: Annotated[File, typer.Option(metavar="FILE", help="Write a summary for CI.")] = None,
    csv: Annotated[File, typer.Option(metavar="FILE", help="Write a row for each result.")] = None,
    out: Annotated[
        File,
        typer.Option(
            metavar="DIR",
            help="Write each module as DIR/PROGRAM.TARGET.vmfb, with its weights and kept IR.",
        ),
    ] = None,
) -> Destinations:
    files = {"html": html, "junit": junit, "markdown": markdown, "csv": csv}
    return Destinations(json, out, {name: path for name, path in files.items() if path})
