"""Commands that read what the fleet has done."""

import os
from pathlib import Path
from typing import Annotated

import typer

from ireefleet.base.terminal import say
from ireefleet.cli.completion import job_names
from ireefleet.cli.gate_options import GateOptions, gate_from_options
from ireefleet.cli.options import (
    JobReference,
    Json,
    Labels,
    fleet_on_demand,
    labels_of,
    open_fleet,
    with_options,
)
from ireefleet.cli.report_options import (
    Destinations,
    FailIfFlaky,
    destinations_from_options,
    status_of,
)


@with_options(destinations_from_options, "to")
@with_options(gate_from_options, "gate")
def show(
    job: Annotated[
        str,
        typer.Argument(
            help="A job's id, the start of one, a job's name, or a report's file.",
            autocompletion=job_names,
        ),
    ],
    to: Destinations,
    gate: GateOptions,
    fail_if_flaky: FailIfFlaky = False,
) -> None:
    """Print a job's results so far, or those in a saved report."""
    from ireefleet.cli.output import emit_report, emit_report_file, prepare_outputs

    with fleet_on_demand() as fleet:
        judge = gate.judge(fleet, to)
        if job.lower().endswith(".json") and os.path.lexists(job):
            report = emit_report_file(Path(job), to, judge)
        else:
            handle = fleet().job(job)
            prepare_outputs(to)
            emit_report(fleet(), report := judge(handle.report()), to)
    raise typer.Exit(status_of(report, fail_if_flaky))


def jobs(
    limit: Annotated[int, typer.Option(help="How many to list.")] = 20,
    state: Annotated[
        str | None, typer.Option(help="Only jobs in this state, such as running or failed.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="Only jobs of this name.")] = None,
    submitter: Annotated[str | None, typer.Option(help="Only this user's.")] = None,
    label: Labels = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Only jobs submitted within this time, such as 7d."),
    ] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Only jobs submitted longer ago than this.")
    ] = None,
    before: Annotated[
        str | None, typer.Option(metavar="JOB", help="List the jobs that came before this one.")
    ] = None,
    json: Json = None,
) -> None:
    """List the latest jobs."""
    from ireefleet.cli.output import emit
    from ireefleet.reports.listings import render_jobs

    with open_fleet() as fleet:
        summaries = fleet.jobs(
            limit,
            state=state,
            name=name,
            submitter=submitter,
            before=before,
            labels=labels_of(label),
            since=since,
            older_than=older_than,
        )
    is_filtered = any((state, name, submitter, before, label, since, older_than))
    rendered = render_jobs(summaries, is_full=len(summaries) == limit, is_filtered=is_filtered)
    emit(rendered, summaries, json)


def logs(
    reference: Annotated[
        str,
        typer.Argument(
            metavar="RESULT|JOB", help="A result's id, or a job.", autocompletion=job_names
        ),
    ],
    match: Annotated[
        str, typer.Argument(help="Only the tasks whose step or name has this text.")
    ] = "",
    json: Json = None,
) -> None:
    """Print the command and the output of each attempt."""
    from ireefleet.cli.output import emit
    from ireefleet.reports.listings import render_attempts

    with open_fleet() as fleet:
        attempts = [each for each in fleet.logs(reference) if match in f"{each.step} {each.task}"]
    emit(render_attempts(attempts), attempts, json)


def fetch(
    reference: Annotated[
        str,
        typer.Argument(
            metavar="DIGEST|JOB", help="An artifact (sha256:…), or a job.", autocompletion=job_names
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            "--out",
            "-o",
            metavar="FILE",
            help="The file to write. By default it is named after the digest or the job.",
        ),
    ] = None,
) -> None:
    """Write one artifact to a file, or all of a job's to a zip."""
    from ireefleet.cli.output import write_artifact

    with open_fleet() as fleet:
        job = None if reference.startswith("sha256:") else fleet.job(reference)
        name = f"{job.id}.zip" if job else reference.removeprefix("sha256:")[:16]
        path = out / name if out and out.is_dir() else out or Path(name)
        if job:
            job.download(path)
        else:
            write_artifact(fleet, reference, path)
    say(str(path))


def repro(
    reference: Annotated[
        str,
        typer.Argument(
            metavar="RESULT|JOB", help="A result's id, or a job.", autocompletion=job_names
        ),
    ],
    match: Annotated[str, typer.Argument(help="Of a job: the case whose name has this text.")] = "",
    out: Annotated[
        Path | None,
        typer.Option(
            "--out",
            "-o",
            metavar="DIR|FILE.zip",
            help="Where to write the reproducer. Default: repro-RESULT.",
        ),
    ] = None,
) -> None:
    """Write a script and its files, which show a failure with stock IREE tools alone."""
    from ireefleet.reports.choosing import choose_result
    from ireefleet_jobs.base.errors import NotFoundError

    with open_fleet() as fleet:
        try:
            job = fleet.job(reference)
        except NotFoundError:
            job = None
        result_id = choose_result(job.report(), match).id if job else reference
        fleet.reproduce(result_id, path := out or Path(f"repro-{result_id}"))
    say(str(path))


def trace(
    job: JobReference,
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", "-o", metavar="FILE", help="The file to write. Default: JOB.trace.json."
        ),
    ] = None,
) -> None:
    """Write a job's timeline on each node, for ui.perfetto.dev."""
    from ireefleet.cli import own_files
    from ireefleet.reports.trace import trace_json

    with open_fleet() as fleet:
        handle = fleet.job(job)
        path = out or Path(f"{handle.id}.trace.json")
        own_files.save(path, "trace", trace_json(handle.timeline()).encode())
    if str(path) != "-":
        say(str(path))


def inspect(
    source: Annotated[str, typer.Argument(help="A model, or a module's digest (sha256:…).")],
    json: Json = None,
) -> None:
    """List the functions of a model or an artifact, with their signatures."""
    from ireefleet.cli.output import emit, emit_report, prepare_outputs
    from ireefleet.cli.overrides import Overrides
    from ireefleet.reports.listings import render_functions, render_record

    prepare_outputs(Destinations(json))
    with open_fleet() as fleet:
        if source.startswith("sha256:"):
            record = fleet.artifact(source)
            emit(render_record(record), record, json)
            return
        job = Overrides(import_only=True).submit(fleet, [source])
        try:
            report = job.wait()
        except KeyboardInterrupt:
            job.cancel()
            raise
        if not all(result.functions for result in report.results):
            emit_report(fleet, report, Destinations(json))
            raise typer.Exit(report.exit_status)
        functions = [function for result in report.results for function in result.functions]
        emit(render_functions(functions), {"functions": functions}, json)
