"""How each result stands against its line of history: its trend, and since when it fails."""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

from ireefleet_jobs.base.outcomes import NO_VERDICT, Outcome, Step, is_failure
from ireefleet_jobs.changes.lines import JobResults, LineJob
from ireefleet_jobs.changes.verdicts import Changed, compare_verdicts, says_nothing
from ireefleet_jobs.results.changes import ChangeKind, Onset
from ireefleet_jobs.results.pairing import has_no_case_name, pair_results
from ireefleet_jobs.results.report import Result, Trend

REMEMBERED_RUNS = 8
"""How far back a run can show a case to be flaky."""
_BY_URGENCY = (Trend.NEW, Trend.DIFFERENT, Trend.FIXED, Trend.KNOWN, None)
_OF_THE_ENVIRONMENT = (Step.INSTALL, Step.IMPORT, Step.REFERENCE)
"""These steps read packages and files that no fingerprint covers, and which may be mended."""
_NOT_OF_THE_CASE = (*NO_VERDICT, Outcome.SKIPPED, Outcome.DISAGREED)
"""These outcomes depend on the rest of their job."""


class Run(NamedTuple):
    """One case in one job. It has no result if that job lacks it."""

    job: LineJob
    result: Result | None
    is_own: bool = True
    """False if the result came before the program's cases were known, and only stands for it."""

    @property
    def has_failed(self) -> bool:
        return bool(self.result and is_failure(self.result.outcome))

    @property
    def stored_onset(self) -> Onset | None:
        is_current = self.is_own and self.job.is_traced and not self.job.is_experiment
        return self.result.failing_since if self.result and is_current else None


def onset_of(newest_first: Sequence[Run]) -> Onset | None:
    """Find since when a case fails. A stored onset reaches back past what retention removed."""
    onset = None
    for later, run in enumerate(takewhile(lambda run: run.has_failed, newest_first)):
        if stored := run.stored_onset:
            return stored.replace(jobs=stored.jobs + later)
        onset = Onset(job=run.job.id, at=run.job.submitted_at, jobs=later + 1)
    return onset


def is_flaky(result: Result, others: Iterable[Result]) -> bool:
    """Whether a case has both passed and failed with nothing changed, on one device."""

    def counts(each: Result) -> bool:
        return each.outcome not in _NOT_OF_THE_CASE and each.step not in _OF_THE_ENVIRONMENT

    def contradicts(other: Result) -> bool:
        devices = {result.device_id, other.device_id} - {None}
        is_alike = other.fingerprint == result.fingerprint and len(devices) <= 1
        return is_alike and is_failure(other.outcome) != is_failure(result.outcome)

    can_tell = bool(result.fingerprint) and counts(result)
    return result.is_flaky or (can_tell and any(map(contradicts, filter(counts, others))))


def with_trends(
    job: LineJob, results: Sequence[Result], earlier: Iterable[JobResults], recent: Iterable[Result]
) -> list[Result]:
    """Give each result its trend. `earlier` is newest first, and is read only as far as needed.

    `recent` are the results of the suite's latest jobs, and of this job's own earlier rounds.
    """
    by_fingerprint: dict[str, list[Result]] = {}
    for other in recent:
        by_fingerprint.setdefault(other.fingerprint, []).append(other)
    pasts = _pasts_of(results, earlier)
    traced = []
    for result in results:
        past = pasts.get(result.id, [])
        trend = _trend_since(past[0].result, result) if past else None
        flaky = is_flaky(result, by_fingerprint.get(result.fingerprint, ()))
        onset = onset_of([Run(job, result.replace(failing_since=None)), *past])
        traced.append(
            result.replace(
                trend=Trend.FLAKY if flaky else trend, is_flaky=flaky, failing_since=onset
            )
        )
    return traced


def _pasts_of(results: Sequence[Result], earlier: Iterable[JobResults]) -> dict[str, list[Run]]:
    """For each result, the earlier runs that say something of it, back to where it last passed."""
    pasts: dict[str, list[Run]] = {}
    unsettled = {each.id for each in results if each.outcome not in (*NO_VERDICT, Outcome.SKIPPED)}
    for job, theirs in earlier if unsettled else ():
        found: dict[str, tuple[Result, list[Result | None]]] = {}
        for old, new, _ in pair_results(theirs, results):
            if new and new.id in unsettled and not (old and says_nothing(old, about=new)):
                found.setdefault(new.id, (new, []))[1].append(old)
        for new, olds in found.values():
            old = min(olds, key=lambda each: _BY_URGENCY.index(_trend_since(each, new)))
            is_own = old is not None and has_no_case_name(old) == has_no_case_name(new)
            run = Run(job, old, is_own)
            pasts.setdefault(new.id, []).append(run)
            if run.stored_onset or not (run.has_failed and is_failure(new.outcome)):
                unsettled.remove(new.id)
        if not unsettled:
            break
    return pasts


def _trend_since(old: Result | None, new: Result) -> Trend | None:
    """What a diff of the two would say, in one word."""
    change = compare_verdicts(old, new)
    kind = change.kind if isinstance(change, Changed) else None
    if not is_failure(new.outcome):
        return Trend.FIXED if kind is ChangeKind.FIXED else None
    if kind in (ChangeKind.BROKE, ChangeKind.ADDED):
        return Trend.NEW
    return Trend.DIFFERENT if kind else Trend.KNOWN
