"""Commands that start, follow and stop jobs."""

import errno
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ireefleet.base.terminal import say
from ireefleet.cli.explain import DEFAULT_FOLDER, follow_explanation
from ireefleet.cli.gate_options import GateOptions, Judge, gate_from_options
from ireefleet.cli.hangup import leave_the_terminal
from ireefleet.cli.job_options import Sources, overrides_from_options
from ireefleet.cli.options import JobReference, Labels, labels_of, open_fleet, with_options
from ireefleet.cli.report_options import (
    Destinations,
    FailIfFlaky,
    destinations_from_options,
    status_of,
)
from ireefleet_jobs.base.errors import RequestError
from ireefleet_jobs.base.outcomes import is_failure

if TYPE_CHECKING:
    from ireefleet.cli.overrides import Overrides
    from ireefleet.client.fleet import Fleet
    from ireefleet.client.handle import JobHandle
    from ireefleet_jobs.results.report import Report


@with_options(destinations_from_options, "to")
@with_options(gate_from_options, "gate")
@with_options(overrides_from_options, "overrides")
def run(
    overrides: "Overrides",
    sources: Sources,
    to: Destinations,
    gate: GateOptions,
    fail_if_flaky: FailIfFlaky = False,
    update_expected: Annotated[
        bool,
        typer.Option("--update-expected", help="Rewrite the expected failures to fit the results."),
    ] = False,
    explain: Annotated[
        bool,
        typer.Option("--explain", help="Then find the operations at fault, as `explain` does."),
    ] = False,
) -> None:
    """Submit a job, show its progress, and print its results. Ctrl-C cancels it."""
    from ireefleet.base.agent_process import early_agent

    if update_expected:
        overrides.require_lists(sources)
    with early_agent():
        from ireefleet.cli.output import prepare_outputs, write_reports

        prepare_outputs(to)
        with open_fleet() as fleet, fleet.holding():
            judge = gate.judge(lambda: fleet, to, (overrides.benchmark or {}).get("threshold"))
            report = follow(fleet, overrides.submit(fleet, sources), to, judge, owns_job=True)
            if explain and any(is_failure(result.outcome) for result in report.results):
                is_aside = Path("-") in (to.json, *to.files.values())
                job = fleet.submit_explanation(report.job)
                if (
                    follow_explanation(fleet, job, to.out or DEFAULT_FOLDER, is_aside=is_aside)
                    == 130
                ):
                    raise typer.Exit(130)
                if (page := to.files.get("html")) and page != Path("-"):  # Now with the findings.
                    write_reports(fleet, report, Destinations(files={"html": page}))
    if update_expected:
        from ireefleet.submission.expectations import update_lists

        for line in update_lists(
            sources, overrides.configs, report.results, import_only=overrides.import_only
        ):
            say(line, sys.stderr)
    raise typer.Exit(status_of(report, fail_if_flaky))


@with_options(overrides_from_options, "overrides")
def submit(overrides: "Overrides", sources: Sources) -> None:
    """Queue a job, print its id, and return."""
    with open_fleet() as fleet:
        _announce(overrides.submit(fleet, sources, detach=True))


@with_options(destinations_from_options, "to")
@with_options(gate_from_options, "gate")
def resubmit(
    job: JobReference,
    to: Destinations,
    gate: GateOptions,
    toolchain: Annotated[
        str | None,
        typer.Option(
            metavar="VERSION|NAME", help="A release of IREE or your own build, for every target."
        ),
    ] = None,
    target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="DEVICE[:ARCH]",
            help="A new target, or one of the job's own by name. Repeatable.",
        ),
    ] = None,
    name: Annotated[str | None, typer.Option(help="The new job's name.")] = None,
    label: Labels = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Only queue it and print its id, as `submit` does.")
    ] = False,
) -> None:
    """Run a stored job again as a new one, without its original files."""
    from ireefleet.cli.output import prepare_outputs

    if detach and (gate.baseline or to != Destinations()):
        raise RequestError("--detach gives no report. Give the other options to `ireefleet wait`.")
    prepare_outputs(to)
    with open_fleet() as fleet, fleet.holding():
        judge = gate.judge(lambda: fleet, to)
        handle = fleet.resubmit(
            job,
            toolchain=toolchain,
            targets=target or (),
            name=name,
            labels=labels_of(label),
            detach=detach,
        )
        if not detach:
            raise typer.Exit(follow(fleet, handle, to, judge, owns_job=True).exit_status)
        _announce(handle)


@with_options(destinations_from_options, "to")
@with_options(gate_from_options, "gate")
def wait(
    job: JobReference, to: Destinations, gate: GateOptions, fail_if_flaky: FailIfFlaky = False
) -> None:
    """Follow a job to its end, and print its results. Ctrl-C only detaches."""
    from ireefleet.cli.output import prepare_outputs

    with open_fleet() as fleet:
        handle = fleet.job(job)
        prepare_outputs(to)
        with fleet.holding(handle):
            report = follow(fleet, handle, to, gate.judge(lambda: fleet, to), owns_job=False)
    raise typer.Exit(status_of(report, fail_if_flaky))


def cancel(job: JobReference) -> None:
    """Stop a job. Its results so far stay."""
    with open_fleet() as fleet:
        (handle := fleet.job(job)).cancel()
        say(f"Job {handle.id} is {handle.state}.")


def retry(
    job: JobReference,
    wait: Annotated[bool, typer.Option("--wait", help="Follow it, as `wait` does.")] = False,
) -> None:
    """Queue a finished job again, to run what was not as expected."""
    with open_fleet() as fleet:
        handle = fleet.job(job).retry()
        if wait:
            raise typer.Exit(follow(fleet, handle, Destinations(), owns_job=False).exit_status)
        _announce(handle)


def pin(job: JobReference) -> None:
    """Keep a job whole, whatever `gc` and retention remove."""
    with open_fleet() as fleet:
        (handle := fleet.job(job)).pin()
        say(f"Job {handle.id} is pinned.")


def unpin(job: JobReference) -> None:
    """Let a pinned job be removed in its time."""
    with open_fleet() as fleet:
        (handle := fleet.job(job)).unpin()
        say(f"Job {handle.id} is not pinned.")


def _announce(job: "JobHandle") -> None:
    print(job.id, flush=True)
    if waiting := job.progress().waiting:
        say(f"It is queued. {waiting.replace('JOB', job.id)}", sys.stderr)


def follow(
    fleet: "Fleet",
    job: "JobHandle",
    to: Destinations,
    judge: Judge | None = None,
    *,
    owns_job: bool,
) -> "Report":
    """Show a job's progress and then its results. Ctrl-C ends the command."""
    from ireefleet.cli.output import emit_report, wait_showing_progress

    try:
        report = wait_showing_progress(job)
    except (KeyboardInterrupt, OSError) as error:
        if isinstance(error, OSError):
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
            leave_the_terminal()  # Showing progress met the closed terminal before its signal came.
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # A second one must not cut the clean-up.
        if owns_job:
            job.cancel()
            emit_report(fleet, job.report(), to)
        else:
            say(f"Detached. To follow it again: ireefleet wait {job.id}", sys.stderr)
        raise typer.Exit(130) from None
    report = judge(report) if judge else report
    if report.gate:
        from ireefleet.client.diffs import record_gate

        record_gate(fleet, report)
    emit_report(fleet, report, to)
    return report
