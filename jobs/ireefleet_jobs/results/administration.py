"""The values of running a fleet for a team: users, listings and retention."""

from enum import StrEnum
from typing import Annotated

from pydantic import AfterValidator, Field

from ireefleet_jobs.base.value import Value
from ireefleet_jobs.results.report import JobState
from ireefleet_jobs.spec.fields import Duration, Many, Name, Priority, Size, Spec
from ireefleet_jobs.spec.labels import REMATCH_OF, label_words, parse_labels


class Role(StrEnum):
    """Each may do what those before it may."""

    VIEW = "view"
    SUBMIT = "submit"
    ADMIN = "admin"

    def covers(self, other: "Role") -> bool:
        return list(Role).index(self) >= list(Role).index(other)


class User(Spec):
    """Whoever holds one token. Jobs belong to its name, and fair shares go by it."""

    name: Name
    role: Role = Role.SUBMIT
    max_priority: Priority | None = None
    """The highest priority that its jobs may have. None sets no cap."""


LabelWords = Annotated[
    Many[str], AfterValidator(lambda words: tuple(label_words(parse_labels(words))))
]
"""Such as `branch=main`, the form that labels have in a query."""


class JobFilter(Spec):
    state: JobState | None = None
    name: Name | None = None
    submitter: Name | None = None
    label: LabelWords = ()
    since: Duration | None = None
    """Only those submitted within this time."""
    older_than: Duration | None = None
    before: Name | None = None
    """The last job of the previous page."""
    limit: Annotated[int, Field(ge=1, le=10_000)] = 20


def rematches_of(before: str, after: str) -> JobFilter:
    """Finds the latest job that timed these two against each other."""
    return JobFilter(label=(f"{REMATCH_OF}={before} {after}",), limit=1)


class BaselineFilter(Spec):
    label: LabelWords = ()
    name: Name | None = None


class CaseFilter(Spec):
    name: Annotated[str, Field(pattern=r"^[^\x00-\x1f]{1,500}$")]
    """A program, or PROGRAM/CASE."""
    target: Annotated[str, Field(pattern=r"^[^\x00-\x1f]{1,500}$")] | None = None
    label: LabelWords = ()
    submitter: Name | None = None


class Retention(Spec):
    older_than: Duration | None = None
    """Remove what no job has used for this long."""
    max_size: Size | None = None
    """Remove the least recently used until the rest fits."""
    logs_older_than: Duration | None = None
    """Remove the tasks and attempts, with their logs, of the jobs that ended this long ago."""
    results_older_than: Duration | None = None
    """Remove the jobs that ended this long ago, with their verdicts and their times."""
    dry_run: bool = False


class Collected(Value):
    """What `gc` removed, or in a dry run would remove."""

    artifacts: int
    freed: int
    remaining: int
    dry_run: bool
    tasks: int = 0
    """Those that went with their attempts and logs."""
    jobs: int = 0
    """Those that went with their results and times."""
    kept_jobs: int = 0
    """Those that nothing is removed from: unfinished, pinned, or the baseline of a branch."""
