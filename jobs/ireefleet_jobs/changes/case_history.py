"""One case's verdicts over many jobs: since when it fails, and how often it was flaky."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import takewhile

from ireefleet_jobs.base.outcomes import NO_VERDICT, Outcome, Step, is_failure
from ireefleet_jobs.base.text import counted
from ireefleet_jobs.base.value import Value
from ireefleet_jobs.results.pairing import has_no_case_name
from ireefleet_jobs.results.report import Result, Trend
from ireefleet_jobs.spec.labels import EXPERIMENTS, is_in_line, show_labels

MOST_RUNS = 400


class CaseRun(Value):
    """The result of a case in one job."""

    job: str
    job_name: str
    labels: dict[str, str]
    at: datetime
    """When its job was submitted."""
    result: str
    outcome: str
    step: str
    as_expected: bool
    cause: str | None
    toolchain: str | None
    device_id: str | None
    is_flaky: bool
    """It both passed and failed with nothing changed, within its job or between jobs."""

    @property
    def has_failed(self) -> bool:
        return is_failure(self.outcome)

    @property
    def verdict(self) -> str:
        return f"{self.outcome} at {self.step}" if self.has_failed else self.outcome


class CaseHistory(Value):
    """The verdicts on one case and target, over one user's jobs."""

    program: str
    case: str | None
    target: str
    submitter: str
    runs: list[CaseRun]
    """Oldest first."""
    is_cut_short: bool
    """It has older runs than these."""
    failing_since: CaseRun | None
    last_good: CaseRun | None
    """If it fails now: the first run of that stretch of failures, and the run before it."""
    flaky: int
    finding: str

    @property
    def label(self) -> str:
        is_plain = self.case in (None, self.program.rpartition("/")[2])
        return f"{self.program if is_plain else f'{self.program}/{self.case}'} on {self.target}"


class JobOfResult(Value):
    id: str
    name: str
    submitter: str
    labels: dict[str, str]
    submitted_at: datetime


_Entry = tuple[JobOfResult, Result]


def case_histories(entries: Iterable[_Entry], *, is_cut_short: bool) -> list[CaseHistory]:
    """From one program's results, oldest first. Each user's are kept apart."""
    by_target: dict[tuple[str, str], list[_Entry]] = {}
    for job, result in entries:
        by_target.setdefault((job.submitter, result.stated_column), []).append((job, result))
    return [
        _history(case, own, is_cut_short)
        for _, of_target in sorted(by_target.items())
        for case, own in _by_case(of_target)
    ]


def _by_case(entries: Sequence[_Entry]) -> Iterator[tuple[str | None, list[_Entry]]]:
    """A result from before its program's cases were known counts for each of them."""
    named: dict[str | None, list[_Entry]] = {}
    unnamed: dict[str, _Entry] = {}
    for job, result in entries:
        if has_no_case_name(result):
            unnamed.setdefault(job.id, (job, result))
        else:
            named.setdefault(result.case, []).append((job, result))
    for case, own in (named or {None: []}).items():
        jobs = {job.id for job, _ in own}
        others = (entry for job_id, entry in unnamed.items() if job_id not in jobs)
        yield case, sorted([*own, *others], key=lambda entry: entry[0].submitted_at)


def _history(case: str | None, entries: Sequence[_Entry], is_cut_short: bool) -> CaseHistory:
    runs = [_run(*entry) for entry in entries[-MOST_RUNS:]]
    is_cut_short = is_cut_short or len(entries) > MOST_RUNS
    since, last_good = _stretch_of_failures(runs)
    flaky = sum(run.is_flaky for run in runs)
    finding = _finding(runs, since, last_good)
    if flaky:
        finding += f" It was flaky in {flaky:,} of {counted(len(runs), 'run')}."
    job, result = entries[-1]
    return CaseHistory(
        program=result.program,
        case=case,
        target=result.stated_column,
        submitter=job.submitter,
        runs=runs,
        is_cut_short=is_cut_short,
        failing_since=since,
        last_good=last_good,
        flaky=flaky,
        finding=finding,
    )


def _run(job: JobOfResult, result: Result) -> CaseRun:
    facts = {"outcome", "step", "as_expected", "cause", "toolchain", "device_id"}
    return CaseRun(
        job=job.id,
        job_name=job.name,
        labels=job.labels,
        at=job.submitted_at,
        result=result.id,
        is_flaky=result.is_flaky or result.trend is Trend.FLAKY,
        **{name: getattr(result, name) for name in facts},
    )


def _verdicts(runs: Sequence[CaseRun]) -> list[CaseRun]:
    """One for each job on the latest one's branch, newest first. On several devices, a failure.

    A pull request counts only where there is nothing else.
    A run that stopped short of the step at which the case last failed says nothing about it.
    """
    judged = [run for run in runs if run.outcome not in (*NO_VERDICT, Outcome.SKIPPED)]
    latest = [run for run in judged if run.labels.keys().isdisjoint(EXPERIMENTS)] or judged
    judged = [run for run in judged if is_in_line(run.labels, of=latest[-1].labels)]
    failed_at = next((Step(run.step) for run in reversed(judged) if run.has_failed), None)
    by_job: dict[str, CaseRun] = {}
    for run in judged:
        is_shallow = run.outcome in (Outcome.IMPORTED, Outcome.COMPILED)
        says_nothing = is_shallow and failed_at and not Step(run.step).reaches(failed_at)
        if not says_nothing and (run.has_failed or run.job not in by_job):
            by_job[run.job] = run
    return list(by_job.values())[::-1]


def _stretch_of_failures(runs: Sequence[CaseRun]) -> tuple[CaseRun | None, CaseRun | None]:
    verdicts = _verdicts(runs)
    if not (failures := list(takewhile(lambda run: run.has_failed, verdicts))):
        return None, None
    return failures[-1], next(iter(verdicts[len(failures) :]), None)


def _finding(runs: Sequence[CaseRun], since: CaseRun | None, last_good: CaseRun | None) -> str:
    if since and last_good:
        return f"It has failed since {_named(since)}. It was last good in {_named(last_good)}."
    if since:
        return f"It has failed since {_named(since)}, and no good run before that is on record."
    if verdicts := _verdicts(runs):
        return f"It last {verdicts[0].outcome} in {_named(verdicts[0])}."
    return "No job has given a verdict on it."


def _named(run: CaseRun) -> str:
    return f"job {run.job}" + (f" ({labels})" if (labels := show_labels(run.labels)) else "")
