"""Lines of history: which jobs are of one suite, and which come before a job.

A line is the jobs of one suite and branch, by one user or by those who speak for that branch.
Trends, gates, histories, retention and webhooks all go by this order. See docs/changes.md.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from ireefleet_jobs.resolve.job import Job
from ireefleet_jobs.results.report import Result
from ireefleet_jobs.results.setup import Setup
from ireefleet_jobs.spec.labels import PULL_REQUEST, RUN


@dataclass(frozen=True)
class LineJob:
    """A job, with what places it in history."""

    id: str
    name: str
    origin: str | None
    submitter: str
    submitted_at: datetime
    labels: Mapping[str, str]
    number: int
    """The store counts jobs as they come, whatever the clock says."""
    place: int
    """The number of its commit's first job, so that a rerun stays with its commit."""
    suite: str
    branch: str
    """Of a pull request, the branch that it is to be merged into."""
    is_experiment: bool
    is_speaker: bool
    """An admin has said that its submitter speaks for its branch."""
    scope: str
    toolchains: str
    targets: str
    has_ended: bool
    """It ran to its end, and was not cancelled."""
    is_traced: bool
    """The trends that are stored with its results are up to date."""

    @property
    def line(self) -> tuple[str, ...]:
        """What the jobs of one line share. Experiments stand beside it."""
        experiment = f"#{self.labels.get(PULL_REQUEST, '')}" if self.is_experiment else ""
        return self.suite, self.branch, "" if self.is_speaker else self.submitter, experiment


JobResults = tuple[LineJob, Sequence[Result]]


def targets_of(job: Job) -> str:
    """A line for each target, with where it runs: a board's `cpu` is not the node's."""
    places = {
        json.dumps([each.name, each.device, each.arch, each.on, each.emulate], sort_keys=True)
        for each in job.targets
    }
    return "\n".join(sorted(places))


def share_a_target(ours: str, theirs: str) -> bool:
    return not set(ours.splitlines()).isdisjoint(theirs.splitlines())


def share_most_programs(ours: Setup, theirs: Setup) -> bool:
    shared = ours.programs.keys() & theirs.programs.keys()
    return len(shared) > max(len(ours.programs), len(theirs.programs)) / 2


def are_one_suite(ours: Setup, theirs: Setup) -> bool:
    """Whether two jobs are plainly of the same models, as in two checkouts of one project."""
    return share_most_programs(ours, theirs) and any(
        name in theirs.programs and theirs.programs[name].source == program.source
        for name, program in ours.programs.items()
    )


def jobs_before(job: LineJob, candidates: Iterable[LineJob]) -> list[LineJob]:
    """Those that a job may be held against. The first is its baseline, and older ones follow."""
    earlier = (each for each in candidates if _precedes(each, job))
    return newest_first(earlier, job.scope, job.toolchains)


def newest_first(jobs: Iterable[LineJob], scope: str, toolchains: str) -> list[LineJob]:
    """Order jobs for a later one that has this scope and these toolchains.

    Jobs that left out something else count only if there are no others. Of one commit's jobs, as in
    a matrix of CI, the most alike comes first.
    """
    jobs = list(jobs)
    return sorted(
        [each for each in jobs if each.scope in ("", scope)] or jobs,
        key=lambda e: (e.place, e.scope == scope, e.toolchains == toolchains, e.number),
        reverse=True,
    )


def _precedes(other: LineJob, job: LineJob) -> bool:
    if other.number >= job.number:
        return False
    if (other.suite, other.branch) != (job.suite, job.branch):
        return True
    # Otherwise CI's button to run a job again would make its failures known.
    is_same_run = RUN in job.labels and other.labels.get(RUN) == job.labels[RUN]
    return other.place < job.place or (other.place == job.place and not is_same_run)
