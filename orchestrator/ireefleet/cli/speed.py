"""Commands about how fast things are, and about what broke them."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ireefleet.base.terminal import say
from ireefleet.cli.job_options import Sources, Texts, overrides_from_options
from ireefleet.cli.options import Json, open_fleet, with_options
from ireefleet.cli.report_options import Destinations, destinations_from_options
from ireefleet.cli.run import follow
from ireefleet_jobs.base.errors import MissingFilesError, NotFoundError, RequestError
from ireefleet_jobs.base.text import printable

if TYPE_CHECKING:
    from ireefleet.cli.overrides import Overrides
    from ireefleet.client.fleet import Fleet
    from ireefleet_jobs.results.bisection import Trial
    from ireefleet_jobs.results.report import Report


@with_options(destinations_from_options, "to")
@with_options(overrides_from_options, "overrides")
def compare(
    overrides: "Overrides",
    sources: Annotated[
        list[str], typer.Argument(metavar="JOB JOB | SOURCE...", help="The baseline comes first.")
    ],
    to: Destinations,
    flag_set: Annotated[
        Texts,
        typer.Option(
            metavar="FLAGS",
            help="Flags to compare. Give two sets, or one to compare it with no flags.",
        ),
    ] = None,
    recorded: Annotated[
        bool, typer.Option("--recorded", help="For two jobs: use their own times, and run nothing.")
    ] = False,
    fail_if_slower: Annotated[
        bool, typer.Option("--fail-if-slower", help="Exit with 1 if anything is slower.")
    ] = False,
) -> None:
    """Time two jobs, models, targets, toolchains or flag sets in turns on one device."""
    from ireefleet.cli.output import prepare_outputs

    prepare_outputs(to)
    with open_fleet() as fleet, fleet.holding():
        if len(sources) == 2 and not any(
            ".py:" in each or os.path.lexists(each) for each in sources
        ):
            if flag_set or overrides.changes_more_than_timing:
                raise RequestError(
                    "Two jobs are compared as they are. Give only options of timing."
                )
            report = _compare_jobs(fleet, sources, overrides, to, is_recorded=recorded)
        elif recorded:
            raise RequestError("--recorded compares two jobs. Give their ids.")
        else:
            timed = replace(
                overrides,
                flag_sets=flag_set or (),
                compares=True,
                benchmark=overrides.benchmark or {},
            )
            report = follow(fleet, timed.submit(fleet, sources), to, owns_job=True)
    verdicts = [result.comparison.verdict for result in report.results if result.comparison]
    if not verdicts:
        say("Nothing was compared: no case was timed on both sides.", sys.stderr)
    raise typer.Exit(
        report.exit_status or int(not verdicts or (fail_if_slower and "slower" in verdicts))
    )


def _compare_jobs(
    fleet: "Fleet", jobs: list[str], overrides: "Overrides", to: Destinations, *, is_recorded: bool
) -> "Report":
    from ireefleet.cli.output import emit_report
    from ireefleet_jobs.spec.job_spec import Benchmark
    from ireefleet_jobs.timing.speeds import compare_recorded

    try:
        before, after = map(fleet.job, jobs)
    except NotFoundError as error:
        raise NotFoundError(f"{error} If it is meant as a file, check the path.") from None
    settings = Benchmark.of(overrides.benchmark or {})
    if not is_recorded:
        try:
            return follow(fleet, fleet.compare(before.id, after.id, settings), to, owns_job=True)
        except MissingFilesError:
            say("`gc` has removed their files, so their recorded times are used.", sys.stderr)
    emit_report(
        fleet, report := compare_recorded(after.report(), before.report(), settings.threshold), to
    )
    return report


@with_options(overrides_from_options, "overrides")
def bisect(
    overrides: "Overrides",
    sources: Sources,
    good: Annotated[str, typer.Option(metavar="VERSION", help="A toolchain that works.")],
    bad: Annotated[
        str, typer.Option(metavar="VERSION", help="A toolchain that fails, or is slower.")
    ],
    between: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,…",
            help="The toolchains to search, oldest first. Default: IREE's releases.",
        ),
    ] = None,
    repro: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR|FILE.zip", help="Where to write the reproducer. Default: repro-RESULT."
        ),
    ] = None,
    json: Json = None,
) -> None:
    """Find the first release that fails, or with --benchmark is slower, and write a reproducer."""
    from rich.text import Text

    from ireefleet.cli.output import emit, prepare_outputs
    from ireefleet.client.bisection import follow_bisection
    from ireefleet_jobs.timing.speeds import comparison_of

    def announce(trial: "Trial") -> None:
        say(
            f"{trial.toolchain} is {trial.finding}  {trial.detail}".strip(),
            sys.stderr,
        )

    if overrides.toolchains:
        raise RequestError("bisect chooses the toolchains. Drop --toolchain.")
    prepare_outputs(Destinations(json))
    row = None if between is None else [each.strip() for each in between.split(",") if each.strip()]
    with open_fleet() as fleet, fleet.holding(), overrides.applied_to(sources) as options:
        job = fleet.submit_bisection(*sources, good=good, bad=bad, between=row, **options)
        say(f"The bisection is job {job.id}.", sys.stderr)
        found = follow_bisection(job, announce)
        lines = [found.message]
        if result := found.result:
            lines.append(f"{result.label}: {result.message or comparison_of(result)}")
            try:
                fleet.reproduce(result.id, path := repro or Path(f"repro-{result.id}"))
                found = found.replace(reproducer=str(path))
                lines.append(f"Its reproducer is in {path}")
            except RequestError as error:  # The answer must not be lost over that.
                lines.append(f"{error} Then: ireefleet repro {result.id} --out DIR")
    emit([Text(printable(line)) for line in lines], found, json)
    raise typer.Exit(found.first_bad is None)
