"""Which of a job's failures belong together."""

from collections.abc import Iterable

from ireefleet_jobs.base.outcomes import is_failure
from ireefleet_jobs.results.report import FailureGroup, Result


def group_failures(results: Iterable[Result]) -> list[FailureGroup]:
    """By cause, the largest first."""
    members: dict[tuple[str, str, str], list[Result]] = {}
    for result in results:
        if is_failure(result.outcome):
            members.setdefault((result.step, result.outcome, result.cause or ""), []).append(result)
    return [
        FailureGroup(
            cause=cause,
            step=step,
            outcome=outcome,
            count=len(group),
            unexpected=sum(not result.as_expected for result in group),
            results=[result.id for result in group],
        )
        for (step, outcome, cause), group in sorted(members.items(), key=lambda m: -len(m[1]))
    ]
