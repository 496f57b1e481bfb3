"""Where a job's results go besides the terminal: options of `run`, `wait` and `show`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import typer

from ireefleet.cli.options import Json

File = Path | None


@dataclass(frozen=True)
class Destinations:
    json: File = None
    out: File = None
    files: dict[str, Path] = field(default_factory=dict)
    """By the name of their format."""


def destinations_from_options(
    json: Json = None,
    html: Annotated[File, typer.Option(metavar="FILE", help="Write a page to mail.")] = None,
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
