"""A job's verdict against a baseline: it fails on what got worse, and not on what is known."""

from collections.abc import Sequence

from ireefleet_jobs.results.changes import Diff, DiffContext, Gate
from ireefleet_jobs.results.report import Report


def gated(
    report: Report, diff: Diff, fail_on: Sequence[str], obstacle: str = "", doubt: str = ""
) -> Report:
    """Give the report its changes and its verdict.

    `obstacle` is why a check that was asked for could not be made. `doubt` is why the baseline
    excuses no failure.
    """
    status = diff.exit_status(fail_on)
    message = verdict_on(diff, fail_on)
    own_status = report.replace(gate=None).exit_status
    if doubt and own_status and status != 1:
        status = own_status
        message = f"The gate fails, since its baseline excuses no failure. {doubt}"
    if obstacle:
        message = f"{message if status else 'The gate has no verdict.'} {obstacle}"
    gate = Gate(
        fail_on=list(fail_on),
        exit_status=status or (3 if obstacle else 0),
        message=message,
        baseline=DiffContext(**dict(diff)),
        excuses_failures=not doubt,
    )
    return report.replace(changes=diff.changes, gate=gate)


def judged_by_itself(report: Report, why: str, fail_on: Sequence[str]) -> Report:
    report = report.replace(changes=None, gate=None)
    message = f"{why} So the job is judged by itself."
    gate = Gate(
        fail_on=list(fail_on),
        exit_status=report.exit_status,
        message=message,
        excuses_failures=False,
    )
    return report.replace(gate=gate)


def verdict_on(diff: Diff, fail_on: Sequence[str]) -> str:
    """Say in words what the diff's exit status means."""
    if objections := diff.objections(fail_on):
        return f"The gate fails: {', '.join(f'{n:,} {word}' for word, n in objections.items())}."
    if not diff.is_finished:
        return "The gate has no verdict yet, since a job is unfinished."
    if caveats := diff.caveats(fail_on):
        return " ".join(["The gate has no verdict.", *caveats])
    return (
        f"The gate passes: no change is of a kind that fails it ({', '.join(fail_on) or 'none'})."
    )
