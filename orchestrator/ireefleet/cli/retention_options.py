"""What a server removes by itself: options of `serve`."""

from typing import TYPE_CHECKING, Annotated

import typer

from ireefleet_jobs.base.errors import RequestError, at
from ireefleet_jobs.base.units import parse_age, parse_kept_size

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

    age = _seconds("--retain-age", retain_age)
    results_age = _seconds("--retain-results", retain_results)
    with at("--retain-size"):
        size = None if retain_size is None else parse_kept_size(retain_size)
    if age is None and size is None and results_age is None:
        if retain_dry_run:
            raise RequestError("--retain-dry-run needs a rule. Add --retain-age or --retain-size.")
        return None
    if age and results_age and results_age < age:
        raise RequestError("Verdicts must outlive their files. Raise --retain-results.")
    rule = Retention(older_than=age or results_age, max_size=size, logs_older_than=age)
    results_age = results_age or (age and _RESULTS_OUTLIVE_FILES * age)
    return rule.replace(results_older_than=results_age, dry_run=retain_dry_run)


def stated_age(option: str, text: str | None) -> str | None:
    """Check an age after which verdicts or a server's files go. It may not be 0."""
    with at(option):
        if text is not None and not parse_age(text):
            raise ValueError(f'{text!r} is not an age to keep things for. Write it like "30d".')
    return text


def _seconds(option: str, text: str | None) -> float | None:
    return None if text is None else parse_age(stated_age(option, text))
