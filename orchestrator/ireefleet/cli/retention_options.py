"""What a server removes by itself: options of `serve`."""

from typing import TYPE_CHECKING, Annotated

import typer

from ireefleet_jobs.base.errors import RequestError, at
from ireefleet_jobs.base.units import parse_duration, parse_size

if TYPE_CHECKING:
    from ireefleet_jobs.results.administration import Retention

_RESULTS_OUTLIVE_FILES = 12


def retention_from_options(
    retain_age: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Remove artifacts and logs after this long, such as 30d."),
    ] = None,
    retain_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Keep at most this much of artifacts.")
    ] = None,
    retain_results: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Remove whole jobs after this long [12 × --retain-age]."),
    ] = None,
    retain_dry_run: Annotated[
        bool, typer.Option("--retain-dry-run", help="Only log what those three would remove.")
    ] = False,
) -> "Retention | None":
    """None if nothing is ever to be removed."""
    from ireefleet_jobs.results.administration import Retention

    age = stated_age("--retain-age", retain_age)
    results_age = stated_age("--retain-results", retain_results)
    with at("--retain-size"):
        size = None if retain_size is None else parse_size(retain_size)
    if age is None and size is None and results_age is None:
        if retain_dry_run:
            raise RequestError("--retain-dry-run needs a rule. Add --retain-age or --retain-size.")
        return None
    if age and results_age and results_age < age:
        raise RequestError("Verdicts must outlive their files. Raise --retain-results.")
    rule = Retention(older_than=age or results_age, max_size=size, logs_older_than=age)
    results_age = results_age or (age and _RESULTS_OUTLIVE_FILES * age)
    return rule.replace(results_older_than=results_age, dry_run=retain_dry_run)


def stated_age(option: str, text: str | None) -> float | None:
    """A bare number is refused: who writes 30 means days, and would lose all after 30 seconds."""
    if text is None:
        return None
    with at(option):
        if not (seconds := parse_duration(text)) or not text.strip()[-1].isalpha():
            raise ValueError(f'{text!r} is not an age to keep things for. Write it like "30d".')
    return seconds
