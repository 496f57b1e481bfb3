"""The command that finds the operations at fault."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ireefleet.base.terminal import say
from ireefleet.cli.completion import job_names
from ireefleet.cli.options import Json, open_fleet
from ireefleet.cli.report_options import Destinations

if TYPE_CHECKING:
    from ireefleet.client.fleet import Fleet
    from ireefleet.client.handle import JobHandle

DEFAULT_FOLDER = Path("explained")


def explain(
    reference: Annotated[
        str,
        typer.Argument(
            metavar="JOB|RESULT", help="A job, or a result's id.", autocompletion=job_names
        ),
    ],
    text: Annotated[
        str, typer.Argument(help="Of a job: only results with this in their name.")
    ] = "",
    out: Annotated[
        Path,
        typer.Option("--out", "-o", metavar="DIR", help="Each explanation gets a folder here."),
    ] = DEFAULT_FOLDER,
    budget: Annotated[
        str, typer.Option(metavar="TIME", help="Stop after this long, with the best answer so far.")
    ] = "5m",
    json: Json = None,
) -> None:
    """Find the operation at fault in a failure, and write a small reproducer."""
    from ireefleet.base.agent_process import early_agent

    with early_agent():
        from ireefleet.cli.output import prepare_outputs

        with open_fleet() as fleet, fleet.holding():
            prepare_outputs(Destinations(json))
            job = _earlier_explanation(fleet, reference)
            job = job or fleet.submit_explanation(reference, text, budget=budget)
            with fleet.holding(job):
                status = follow_explanation(fleet, job, out, json)
    raise typer.Exit(status)


def follow_explanation(
    fleet: "Fleet", job: "JobHandle", out: Path, json: Path | None = None, *, is_aside: bool = False
) -> int:
    """Show its progress and then its findings, and give the exit status. Ctrl-C cancels it."""
    from rich.text import Text

    from ireefleet.cli.output import emit, prepare_outputs, wait_showing_progress
    from ireefleet_jobs.base.errors import RequestError
    from ireefleet_jobs.base.text import printable
    from ireefleet_jobs.results.explanation_text import text_of

    say(f"The explanation is job {job.id}.", sys.stderr)
    try:
        prepare_outputs(Destinations(out=out))
        report = wait_showing_progress(job)
        status = report.exit_status
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # A second one must not cut the clean-up.
        job.cancel()
        report, status = job.report(), 130
    except RequestError:
        job.cancel()
        raise
    found = fleet.explanations(job.id, out=out)
    lines = [text_of(found)]
    if not report.conclusion or report.conclusion.exit_status is None:
        why = [result.message for result in report.results] or [f"It was {report.state}."]
        lines += ["", f"The search did not finish. {why[0]}"]
    emit([Text(printable(line)) for line in lines], found, json, is_aside=is_aside)
    lacks_a_folder = any(each.tasks and not each.folder for each in found.explanations)
    return 2 if lacks_a_folder and not status else status


def _earlier_explanation(fleet: "Fleet", reference: str) -> "JobHandle | None":
    """The job of one, which is followed and not explained in its turn."""
    from ireefleet_jobs.base.errors import NotFoundError

    try:
        return fleet.job(fleet.explanations(reference).job)
    except NotFoundError:
        return None
