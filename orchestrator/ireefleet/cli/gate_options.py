"""Holding a job against a baseline: options of `run`, `wait`, `show` and `resubmit`."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ireefleet.base.terminal import say
from ireefleet.cli.completion import job_names
from ireefleet.cli.report_options import Destinations
from ireefleet_jobs.base.errors import RequestError

if TYPE_CHECKING:
    from ireefleet.client.fleet import Fleet
    from ireefleet.client.handle import JobHandle
    from ireefleet_jobs.results.report import Report

Judge = Callable[["Report"], "Report"]
FailOn = Annotated[
    list[str] | None,
    typer.Option(metavar="KINDS", help="The changes that fail, such as worse,slower [worse]."),
]
Retime = Annotated[
    bool, typer.Option("--retime", help="Time doubtful cases again, both modules in turns.")
]


Budget = Annotated[
    str | None, typer.Option(metavar="TIME", help="The most that --retime samples a case [1m].")
]


@dataclass(frozen=True)
class GateOptions:
    baseline: list[str]
    fail_on: list[str] | None
    retime: bool
    budget: str | None

    def judge(
        self, fleet: Callable[[], "Fleet"], to: Destinations, threshold: str | None = None
    ) -> Judge:
        """What gives a report its changes. A wrong option is refused now, before the job runs."""
        if not self.baseline:
            return lambda report: report
        from ireefleet.client.diffs import Differ
        from ireefleet_jobs.results.changes import kinds_to_fail_on

        if to.json and any(to.json.resolve() == Path(each).resolve() for each in self.baseline):
            raise RequestError(
                f"{to.json} is the baseline, so this job's failures would excuse the next one's. "
                "Give --json another name, and move that file into place once you accept it."
            )
        kinds = kinds_to_fail_on(self.fail_on or "worse")
        differ = Differ(
            fleet,
            retime=self.retime,
            threshold=threshold,
            budget=self.budget,
            wait=wait_for_retiming,
        )
        baseline = differ.look_up(self.baseline)
        return lambda report: differ.gate(report, baseline, kinds)


def gate_from_options(
    baseline: Annotated[
        list[str] | None,
        typer.Option(
            metavar="JOB|FILE|KEY=VALUE",
            help="Fail only on what is worse than in this job. Labels are repeatable.",
            autocompletion=job_names,
        ),
    ] = None,
    fail_on: FailOn = None,
    retime: Retime = False,
    budget: Budget = None,
) -> GateOptions:
    if not baseline and (fail_on or retime):
        option = "--fail-on" if fail_on else "--retime"
        raise RequestError(f"{option} needs a baseline. Add one, such as --baseline branch=main.")
    if budget and not retime:
        raise RequestError("--budget bounds --retime. Add that, or drop it.")
    return GateOptions(baseline or [], fail_on, retime, budget)


def wait_for_retiming(job: "JobHandle") -> "Report":
    from ireefleet.cli.output import wait_showing_progress

    say(f"Job {job.id} times the doubtful cases again.", sys.stderr)
    return wait_showing_progress(job)
