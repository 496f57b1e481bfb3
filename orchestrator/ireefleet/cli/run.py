"""Commands that start, follow and stop jobs."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ireefleet.cli.job_options import Sources, overrides_from_options
from ireefleet.cli.options import JobReference, Json, Out, open_fleet, with_options
from ireefleet_jobs.text import printable

if TYPE_CHECKING:
    from ireefleet.cli.overrides import Overrides
    from ireefleet.fleet import Fleet
    from ireefleet.handle import JobHandle


@with_options(overrides_from_options, "overrides")
def run(overrides: "Overrides", sources: Sources, json: Json = None, out: Out = None) -> None:
    """Submit a job, show its progress, and print its results. Ctrl-C cancels it."""
    from ireefleet.cli.output import prepare_outputs

    prepare_outputs(json, out)
    with open_fleet() as fleet:
        _follow(fleet, overrides.submit(fleet, sources), json, out, owns_job=True)


@with_options(overrides_from_options, "overrides")
def submit(overrides: "Overrides", sources: Sources) -> None:
    """Queue a job, print its id, and return."""
    with open_fleet() as fleet:
        _announce(overrides.submit(fleet, sources, detach=True))


def wait(job: JobReference, json: Json = None, out: Out = None) -> None:
    """Follow a job to its end, and print its results. Ctrl-C only detaches."""
    from ireefleet.cli.output import prepare_outputs

    with open_fleet() as fleet:
        handle = fleet.job(job)
        prepare_outputs(json, out)
        _follow(fleet, handle, json, out, owns_job=False)


def cancel(job: JobReference) -> None:
    """Stop a job. Its results so far stay."""
    with open_fleet() as fleet:
        (handle := fleet.job(job)).cancel()
        print(f"Job {handle.id} is {handle.state}.")


def retry(
    job: JobReference,
    wait: Annotated[bool, typer.Option("--wait", help="Follow it, as `wait` does.")] = False,
) -> None:
    """Queue a finished job again, to run what was not as expected."""
    with open_fleet() as fleet:
        handle = fleet.job(job).retry()
        if wait:
            _follow(fleet, handle, None, None, owns_job=False)
        _announce(handle)


def _announce(job: "JobHandle") -> None:
    print(job.id, flush=True)
    if waiting := job.progress().waiting:
        print(printable(f"It is queued. {waiting.replace('JOB', job.id)}"), file=sys.stderr)


def _follow(
    fleet: "Fleet", job: "JobHandle", json: Path | None, out: Path | None, *, owns_job: bool
) -> None:
    from ireefleet.cli.output import emit_report, showing_progress

    try:
        with showing_progress() as show:
            report = job.wait(on_progress=show)
        status = report.exit_status
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # A second one must not cut the clean-up.
        if not owns_job:
            print(f"Detached. To follow it again: ireefleet wait {job.id}", file=sys.stderr)
            raise typer.Exit(130) from None
        job.cancel()
        report, status = job.report(), 130
    emit_report(fleet, report, json, out)
    raise typer.Exit(status)
