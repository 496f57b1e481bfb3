"""What a job's failures mean: which belong together, and which are new."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ireefleet_jobs.base.outcomes import NO_VERDICT, Outcome, Step, is_failure
from ireefleet_jobs.results.report import FailureGroup, Result, Trend

REMEMBERED_RUNS = 8


class PastOutcome(NamedTuple):
    """How one run of a job ended for one case."""

    at: float
    """When its job was submitted, and a little later for each retry."""
    fingerprint: str
    failure: str
    """Empty if there was none."""

    def failed_after(self, step: Step) -> bool:
        steps = list(Step)
        return self.failure.partition(":")[0].endswith(tuple(steps[steps.index(step) + 1 :]))

    @staticmethod
    def of(result: Result, fingerprint: str, at: float) -> "PastOutcome":
        failure = f"{result.outcome} at {result.step}: {result.cause}"
        return PastOutcome(at, fingerprint, failure if is_failure(result.outcome) else "")


def says_nothing(result: Result, earlier: Sequence[PastOutcome]) -> bool:
    """Whether it gives no verdict, or stopped short of the step that failed the last time."""
    if result.outcome in (Outcome.COMPILED, Outcome.IMPORTED):
        return bool(earlier) and earlier[-1].failed_after(Step(result.step))
    return result.outcome in NO_VERDICT or result.outcome == Outcome.SKIPPED


def trend_of(
    result: Result,
    now: PastOutcome,
    earlier: Sequence[PastOutcome],
    *,
    is_first_run: bool,
    since: Sequence[PastOutcome] = (),
) -> Trend | None:
    """`earlier` is of the jobs before this one, oldest first. `since` is of its own first rounds
    and of later jobs, which can show it flaky but cannot make a failure known.

    Flaky is having both passed and failed with nothing changed.
    """
    alike = (each for each in (*earlier, *since, now) if each.fingerprint == now.fingerprint)
    if len({bool(each.failure) for each in alike}) > 1 or result.is_flaky:
        return Trend.FLAKY
    before = earlier[-1].failure if earlier else ""
    if not now.failure:
        return Trend.FIXED if before else None
    if not before:
        return None if is_first_run else Trend.NEW
    return Trend.KNOWN if before == now.failure else Trend.DIFFERENT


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
