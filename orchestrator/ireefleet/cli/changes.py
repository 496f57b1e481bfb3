"""Commands about what changed: between two jobs, and for one case over many."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from ireefleet.cli.completion import job_names
from ireefleet.cli.gate_options import Budget, FailOn, Retime, wait_for_retiming
from ireefleet.cli.options import Json, Labels, fleet_on_demand, labels_of, open_fleet
from ireefleet.cli.report_options import Destinations
from ireefleet_jobs.base.errors import NotFoundError, RequestError, SpecError

Side = Annotated[
    str, typer.Argument(help="A job, or a report that --json wrote.", autocompletion=job_names)
]


def diff(
    before: Side,
    after: Side,
    fail_on: FailOn = None,
    retime: Retime = False,
    threshold: Annotated[
        str | None,
        typer.Option(metavar="SHARE", help="The least difference in time that counts [5%]."),
    ] = None,
    budget: Budget = None,
    json: Json = None,
    markdown: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a summary for CI.")
    ] = None,
) -> None:
    """Say what changed from one job to another: what broke first, and why."""
    from ireefleet.base.saving import STANDARD_OUTPUT
    from ireefleet.cli import own_files
    from ireefleet.cli.output import emit, prepare_outputs
    from ireefleet.client.diffs import Differ, is_saved_report
    from ireefleet.reports.diff_markdown import diff_markdown
    from ireefleet.reports.diff_terminal import render_diff
    from ireefleet_jobs.changes.gating import verdict_on
    from ireefleet_jobs.results.changes import kinds_to_fail_on

    kinds = kinds_to_fail_on(fail_on or "worse")
    if json and json.resolve() in (Path(before).resolve(), Path(after).resolve()):
        raise RequestError(f"The diff would overwrite the report {json}. Give --json another name.")
    prepare_outputs(Destinations(json, files={"markdown": markdown} if markdown else {}))
    with fleet_on_demand() as fleet:
        try:
            differ = Differ(
                fleet, retime=retime, threshold=threshold, budget=budget, wait=wait_for_retiming
            )
        except SpecError as error:
            raise SpecError(error.problem, origin=f"--{error.place[0]}") from None
        found = differ.diff(before, after)
    if found.exit_status(kinds):
        found = found.replace(notes=[*found.notes, verdict_on(found, kinds)])
    has_a_store = retime or not is_saved_report(after)
    if markdown:
        own_files.save(markdown, "markdown", diff_markdown(found, has_a_store=has_a_store).encode())
    rendered = render_diff(found, has_a_store=has_a_store)
    emit(rendered, found, json, is_aside=markdown == STANDARD_OUTPUT)
    raise typer.Exit(found.exit_status(kinds))


def history(
    name: Annotated[
        str, typer.Argument(metavar="PROGRAM[/CASE]", help="A program, or one of its cases.")
    ],
    target: Annotated[str | None, typer.Option(metavar="NAME", help="Only this target.")] = None,
    label: Labels = None,
    limit: Annotated[int, typer.Option(min=1, help="How many verdicts to print of each.")] = 20,
    verdicts: Annotated[
        bool,
        typer.Option("--verdicts", help="Leave out the times. --json then writes the verdicts."),
    ] = False,
    json: Json = None,
) -> None:
    """Print a case's verdict in each job and since when it fails, and then its times."""
    from ireefleet.cli.output import emit
    from ireefleet.reports.listings import render_case_histories, render_history

    with open_fleet() as fleet:
        histories = fleet.case_history(name, target, labels=labels_of(label))
        series = []
        with suppress(NotFoundError):
            series = [] if verdicts else fleet.history(name, target, labels=labels_of(label))
    if json and not verdicts and not series:
        raise NotFoundError(f"{name!r} was never timed. For its verdicts as JSON, add --verdicts.")
    rendered = (*render_case_histories(histories, limit), *render_history(series))
    emit(rendered, histories if verdicts else series, json)
