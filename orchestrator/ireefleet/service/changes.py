"""What changed: diffs of stored jobs, their baselines, and the jobs that time them in turns."""

from itertools import pairwise

from ireefleet.reports.diffs import difference_lines
from ireefleet.store import Store
from ireefleet_jobs.base.errors import NotFoundError, RequestError, suggest
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.changes.diffing import differences
from ireefleet_jobs.changes.history import CaseHistory, Point, Series
from ireefleet_jobs.changes.retiming import doubtful_pairs, narrowed_to
from ireefleet_jobs.resolve.job import Job
from ireefleet_jobs.results.filters import CaseFilter
from ireefleet_jobs.spec.labels import REMATCH_OF
from ireefleet_jobs.spec.requests import JobComparison
from ireefleet_jobs.timing.comparison_jobs import compare_jobs


def rematch(store: Store, wanted: JobComparison, user: str) -> tuple[Job, list[Digest]]:
    """A job that times two others against each other, and the files that it needs."""
    ids = [store.views.find(each, user) for each in (wanted.before, wanted.after)]
    (before, files), (after, more) = map(store.jobs.definition, ids)
    if wanted.only_doubtful:
        old, new = map(store.views.report, ids)
        if not (pairs := doubtful_pairs(old, new, wanted.benchmark.threshold)):
            raise RequestError("No case's time is in doubt, so there is nothing to time again.")
        before = narrowed_to(before, [earlier for earlier, _ in pairs])
        after = narrowed_to(after, [later for _, later in pairs])
    settings = wanted.benchmark.model_dump(exclude_unset=True)
    job = compare_jobs(before, after, ids[0][:6], settings)
    return job.replace(labels={REMATCH_OF: " ".join(ids)}), [*files, *more]


def case_history(store: Store, wanted: CaseFilter, user: str) -> list[CaseHistory]:
    if found := store.history.verdicts(wanted, user):
        return found
    if store.history.verdicts(CaseFilter(name=wanted.name), user):
        raise NotFoundError(f"No result of {wanted.name!r} fits. Leave out the target or a label.")
    programs = store.history.programs()
    advice = suggest(wanted.name, programs) if programs else "Run it first."
    raise NotFoundError(f"No job has a program or a case called {wanted.name!r}. {advice}")


def time_history(store: Store, wanted: CaseFilter, user: str) -> list[Series]:
    if found := store.history.times(wanted, user):
        return [_with_shifts_explained(store, series) for series in found]
    programs = store.history.programs(are_timed=True)
    advice = suggest(wanted.name, programs) if programs and wanted.name not in programs else ""
    raise NotFoundError(
        f"Nothing like {wanted.name!r} was timed. {advice or 'Run it with --benchmark.'}"
    )


def _with_shifts_explained(store: Store, series: Series) -> Series:
    """Add to each shift what differs between its job and the one before it."""

    def explained(before: Point, after: Point) -> Point:
        try:
            old_job, old = store.records.result(before.result)
            new_job, new = store.records.result(after.result)
        except NotFoundError:  # Its job is being retried or removed.
            return after
        found = differences(store.views.setup(old_job), store.views.setup(new_job), [(old, new)])
        same = "The toolchain, the flags and the source are as before."
        return after.replace(changed=list(difference_lines(found)) or [same])

    later = (explained(a, b) if b.shift else b for a, b in pairwise(series.points))
    return series.replace(points=[*series.points[:1], *later])
