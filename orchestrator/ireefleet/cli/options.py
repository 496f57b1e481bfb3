"""Options that several commands share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from ireefleet.fleet import Fleet


def _sets(variable: str) -> Callable[[str | None], None]:
    """Each of the fleet's options is another way to set its variable."""

    def set_variable(value: str | None) -> None:
        if value:
            os.environ[variable] = value

    return set_variable


Home = Annotated[
    str | None,
    typer.Option(
        metavar="DIR", callback=_sets("IREEFLEET_HOME"), help="Where state lives [IREEFLEET_HOME]."
    ),
]
Db = Annotated[
    str | None,
    typer.Option(
        metavar="URL", callback=_sets("IREEFLEET_DB"), help="The database [IREEFLEET_DB]."
    ),
]
Json = Annotated[
    Path | None,
    typer.Option("--json", metavar="FILE", help="Also write it as JSON; - for standard output."),
]
Out = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        help="Write each module as DIR/PROGRAM.TARGET.vmfb, with its weights and kept IR.",
    ),
]


def open_fleet() -> "Fleet":
    from ireefleet.fleet import Fleet

    return Fleet()
