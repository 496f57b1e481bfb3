"""The values of running a fleet for a team: users, listings and retention."""

from enum import StrEnum
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from ireefleet_jobs.base.units import parse_age, parse_kept_size
from ireefleet_jobs.base.value import Value
from ireefleet_jobs.results.report import JobState
from ireefleet_jobs.spec.fields import Duration, Many, Name, Priority, Size, Spec
from ireefleet_jobs.spec.labels import REMATCH_OF, label_words, parse_labels

HOLD_LASTS = 300.0
"""Seconds for which a `JobHold` outlives its last renewal, as when its command is killed."""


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
    speaks_for: Many[Name] = ()
    """The branches on which its jobs are everybody's baselines. `*` stands for all."""


ADMIN = User(name="admin", role=Role.ADMIN)
"""Whoever has the token that a server makes for itself."""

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

    def with_units(self) -> dict[str, str]:
        """Its ages and its size by their keys, written so that each has one reading."""
        amounts = self.model_dump(exclude_none=True, exclude={"dry_run"})
        return {
            key: f"{amount}B" if key == "max_size" else f"{amount:f}s"
            for key, amount in amounts.items()
        }


_Age = Annotated[float, BeforeValidator(parse_age, str)]


class StatedRetention(Retention):
    """A rule as a user states it: each age and size but 0 needs a unit that has one reading."""

    older_than: _Age | None = None
    max_size: Annotated[int, BeforeValidator(parse_kept_size, str)] | None = None
    logs_older_than: _Age | None = None
    results_older_than: _Age | None = None


class JobHold(Spec):
    """Keeps `gc` from one job, and from all that its user submits while the hold lasts."""

    job: Name | None = None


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
    """Those that nothing is removed from: unfinished, waited for, pinned, or baselines."""
