"""A job's verdict against a baseline: it fails only on what is new."""

from collections import Counter
from collections.abc import Sequence

from ireefleet_jobs.base.text import counted
from ireefleet_jobs.results.changes import ChangeKind, Diff, DiffContext, Gate
from ireefleet_jobs.results.report import Report


def share_a_name(one: Report, other: Report) -> bool:
    """Whether they have a program and a target in common."""
    ours, theirs = ({(r.program, r.target) for r in each.results} for each in (one, other))
    return not ours.isdisjoint(theirs)


def gated(
    report: Report,
    diff: Diff,
    fail_on: Sequence[str],
    obstacle: str = "",
    *,
    is_a_guess: bool = False,
) -> Report:
    """The report with its changes. A baseline that shares no case with it is as good as none.

    `obstacle` is why a check that was asked for could not be made. A baseline is a guess if a
    search found it, and it pairs only by having one program: it may be of another model altogether.
    """
    if not diff.compared:
        why = f"The baseline, job {diff.before}, has no case in common with this job."
        return judged_by_itself(report, why, fail_on)
    status = diff.exit_status(fail_on)
    message = " ".join([_message(diff, fail_on, status), *diff.caveats(fail_on)])
    if is_a_guess and not status and (own := report.replace(gate=None).exit_status):
        status = own
        message = "The gate fails: a baseline of another program or target excuses no failure."
    if obstacle:
        message = f"{message if status else 'The gate has no verdict.'} {obstacle}"
    gate = Gate(
        fail_on=list(fail_on),
        exit_status=status or (3 if obstacle else 0),
        message=message,
        baseline=DiffContext(**dict(diff)),
    )
    return report.replace(changes=diff.changes, gate=gate)


def judged_by_itself(report: Report, why: str, fail_on: Sequence[str]) -> Report:
    report = report.replace(changes=None, gate=None)
    message = f"{why} So the job is judged by itself."
    return report.replace(
        gate=Gate(fail_on=list(fail_on), exit_status=report.exit_status, message=message)
    )


def _message(diff: Diff, fail_on: Sequence[str], status: int) -> str:
    if status == 1:
        failing = (change for change in diff.changes if change.is_among(fail_on))
        kinds = Counter(
            "added and failing"
            if c.kind is ChangeKind.ADDED and c.is_unexpected_failure
            else c.kind
            for c in failing
        )
        return f"The gate fails: {', '.join(f'{n:,} {kind}' for kind, n in kinds.items())}."
    if status == 4:
        return "The gate has no verdict yet, since the job is unfinished."
    if status == 3:
        hidden = sum(each.may_hide_a_change for each in diff.unchecked)
        if not hidden:
            return "The gate has no verdict, since the job was cancelled."
        return f"The gate has no verdict, since {counted(hidden, 'case')} could not be checked."
    return (
        f"The gate passes: no change is of a kind that fails it ({', '.join(fail_on) or 'none'})."
    )
