"""Place jobs in their lines of history, and find the jobs that come before one."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from datetime import UTC, datetime
from itertools import product
from typing import Any

import sqlalchemy as sa

from ireefleet.store.database import StorePart
from ireefleet.store.definitions import has_labels, read_labels, read_setup
from ireefleet.store.schema import baseline_searches, jobs, results, speakers, tokens
from ireefleet_jobs.base.outcomes import NO_VERDICT
from ireefleet_jobs.changes.lines import (
    LineJob,
    are_one_suite,
    jobs_before,
    newest_first,
    share_a_target,
    share_most_programs,
    targets_of,
)
from ireefleet_jobs.resolve.job import Job
from ireefleet_jobs.results.administration import ADMIN, Role
from ireefleet_jobs.results.filters import BaselineFilter
from ireefleet_jobs.results.report import JobState
from ireefleet_jobs.results.setup import Setup
from ireefleet_jobs.spec.labels import (
    BASE,
    BRANCH,
    COMMIT,
    REMATCH_OF,
    RUN,
    is_experiment,
    parse_labels,
)

Condition = sa.ColumnElement[bool]

_MOST_EARLIER = 400
_MOST_LINES = 20
_SEARCH_REMEMBERED = 90 * 86400
"""Seconds. Without an end, each gate that names a commit would keep a job for good."""
_STRANGER = (
    "It is by {0}, who does not speak for its branch. To allow that, an admin revokes that token, "
    "and then runs: ireefleet token create {0} --speaks-for {1}"
)
_OTHER_SUITE = (
    "It is of other models or targets. If the two are one suite, give both jobs the same --name."
)

IS_IN_A_SUITE = (jobs.c.suite != "") & ~jobs.c.is_removed
_HAS_ENDED = jobs.c.state.in_([JobState.SUCCEEDED.value, JobState.FAILED.value])
_IS_A_VERDICT = results.c.outcome.not_in([outcome.value for outcome in sorted(NO_VERDICT)])
_HAS_VERDICTS = _HAS_ENDED & sa.exists().where(results.c.job_id == jobs.c.id, _IS_A_VERDICT)
_IS_SPEAKER = sa.exists().where(
    speakers.c.name == jobs.c.submitter,
    (speakers.c.branch == jobs.c.branch) | (speakers.c.branch == "*"),
)
_IS_BY_AN_ADMIN = (jobs.c.submitter == ADMIN.name) | jobs.c.submitter.in_(
    sa.select(tokens.c.name).filter_by(role=Role.ADMIN.value)
)
_LINE_JOBS = (
    sa.select(
        *(jobs.c[field.name] for field in fields(LineJob) if field.name in jobs.c),
        _IS_SPEAKER.label("is_speaker"),
        _HAS_ENDED.label("has_ended"),
        jobs.c.previous.is_not(None).label("is_traced"),
    )
    .where(IS_IN_A_SUITE)
    .order_by(jobs.c.number.desc())
)
NEXT_NUMBER = sa.select(sa.func.coalesce(sa.func.max(jobs.c.number), 0) + 1)


def line_jobs(
    connection: sa.Connection, *conditions: Condition, limit: int | None = _MOST_EARLIER
) -> list[LineJob]:
    """Read the latest jobs that fit, newest first."""
    rows = connection.execute(_LINE_JOBS.where(*conditions).limit(limit)).all()
    labels = read_labels(connection, (row.id for row in rows))
    found = []
    for row in rows:
        columns: dict[str, Any] = row._asdict()
        columns["submitted_at"] = datetime.fromtimestamp(row.submitted_at, UTC)
        found.append(LineJob(**columns, labels=labels[row.id]))
    return found


def place_in_line(
    connection: sa.Connection, job_id: str, job: Job, setup: Setup, submitter: str, origin: str
) -> dict[str, Any]:
    """Give the columns that place a new job. One that runs old programs again is in no suite."""
    number = connection.scalar(NEXT_NUMBER)
    if job.workflow or job.bundling or REMATCH_OF in job.labels:
        return {"number": number}
    suite = _suite_of(connection, job, setup, origin) or job_id
    branch = job.labels.get(BRANCH, "")
    branch = job.labels.get(BASE, branch) if is_experiment(job.labels) else branch
    in_line = sa.select(sa.func.max(jobs.c.place))
    in_line = in_line.filter_by(
        suite=suite, branch=branch, submitter=submitter, is_experiment=False
    )
    of_its_commit = in_line.where(has_labels({COMMIT: job.labels.get(COMMIT, "")}))
    if RUN in job.labels:  # A new run of an older commit is no rerun: the branch was rolled back.
        is_latest = jobs.c.place == connection.scalar(in_line)
        of_its_commit = of_its_commit.where(is_latest | has_labels({RUN: job.labels[RUN]}))
    return {
        "number": number,
        "place": connection.scalar(of_its_commit) or number,
        "suite": suite,
        "branch": branch,
        "is_experiment": is_experiment(job.labels),
        "targets": targets_of(job),
        "toolchains": ", ".join(sorted({target.toolchain for target in job.targets})),
    }


def _suite_of(connection: sa.Connection, job: Job, setup: Setup, origin: str) -> str | None:
    """Find its suite among the jobs of its name: from the same place, or of the same models."""
    targets = targets_of(job)
    namesakes = _LINE_JOBS.where(jobs.c.name == job.name)
    if same := connection.execute(
        namesakes.filter_by(origin=origin, targets=targets).limit(1)
    ).first():
        return str(same.suite)
    for other in _latest_of_each_line(line_jobs(connection, jobs.c.name == job.name)):
        # The first release kept no origin.
        fits = share_most_programs if other.origin is None else are_one_suite
        if share_a_target(targets, other.targets) and (
            other.origin == origin or fits(setup, read_setup(connection, other.id))
        ):
            return other.suite
    return None


def _latest_of_each_line(latest: Iterable[LineJob]) -> list[LineJob]:
    by_line: dict[tuple[str, ...], LineJob] = {}
    for job in latest:
        by_line.setdefault(job.line, job)
    return list(by_line.values())[:_MOST_LINES]


def earlier_in_line(connection: sa.Connection, job: LineJob) -> list[LineJob]:
    """Find the jobs that its trends go by. An experiment goes by its branch's line."""
    on_its_branch = (jobs.c.suite == job.suite) & (jobs.c.branch == job.branch)
    own = _IS_SPEAKER if job.is_speaker else jobs.c.submitter == job.submitter
    authors = _trusted_by(job) if job.is_experiment else [own]
    return _before(connection, job, on_its_branch & ~jobs.c.is_experiment, authors)


def _trusted_by(job: LineJob) -> list[Condition]:
    """Whose jobs may excuse its failures, in the order in which they count."""
    return [_IS_SPEAKER, jobs.c.submitter == job.submitter, _IS_BY_AN_ADMIN]


def _before(
    connection: sa.Connection, job: LineJob, condition: Condition, authors: Sequence[Condition]
) -> list[LineJob]:
    """Find the earlier jobs of the first authors who have any."""
    for author in authors:
        found = line_jobs(connection, condition, author, _HAS_VERDICTS, jobs.c.number < job.number)
        if earlier := jobs_before(job, found):
            return earlier
    return []


def _fits(wanted: BaselineFilter) -> Condition:
    """An experiment fits only a filter that asks for one."""
    labels = parse_labels(wanted.label)
    fits = has_labels(labels) & (jobs.c.name == wanted.name) if wanted.name else has_labels(labels)
    return fits if is_experiment(labels) else fits & ~jobs.c.is_experiment


def _baselines(
    connection: sa.Connection, job: LineJob, wanted: BaselineFilter
) -> Iterator[tuple[LineJob, str]]:
    """Yield the baseline that each suite offers, its own first, and why it excuses nothing."""
    fits = _fits(wanted)
    setup = read_setup(connection, job.id)
    others = line_jobs(connection, fits, jobs.c.suite != job.suite, jobs.c.number < job.number)
    for suite in dict.fromkeys(each.suite for each in (job, *_latest_of_each_line(others))):
        condition = fits & (jobs.c.suite == suite)
        trusted = _before(connection, job, condition, _trusted_by(job))
        for found in (trusted or _before(connection, job, condition, [sa.true()]))[:1]:
            doubt = "" if trusted else _STRANGER.format(found.submitter, found.branch or "'*'")
            if suite != job.suite and wanted.name in (None, job.name):
                theirs = read_setup(connection, found.id)
                if not share_most_programs(setup, theirs):
                    continue
                if not (
                    are_one_suite(setup, theirs) and share_a_target(job.targets, found.targets)
                ):
                    doubt = _OTHER_SUITE
            if found.branch and job.labels.get(BASE, found.branch) != found.branch:
                doubt = f"This job is for {job.labels[BASE]}. Give that branch as the baseline."
            yield found, doubt


def baselines_to_keep(connection: sa.Connection, pending: Sequence[int]) -> set[str]:
    """Find the jobs that a gate would choose: by a branch, or as gates have asked of late.

    `pending` has the numbers of the jobs whose gates may be yet to come.
    """
    is_recent = baseline_searches.c.used_at > time.time() - _SEARCH_REMEMBERED
    searches = connection.scalars(sa.select(baseline_searches.c.filter).where(is_recent)).all()
    conditions = [_fits(BaselineFilter.model_validate_json(text)) for text in searches]
    kept = set()
    for condition in (*conditions, (jobs.c.branch != "") & ~jobs.c.is_experiment):
        lines = defaultdict[tuple[str, ...], list[LineJob]](list)
        for job in line_jobs(connection, condition, _HAS_VERDICTS, limit=None):
            lines[job.line].append(job)
        for line, moment in product(lines.values(), (*pending, math.inf)):
            earlier = [job for job in line if job.number < moment]
            newest = max((job.place for job in earlier), default=0)
            alike = {(job.scope, job.toolchains) for job in earlier if job.place == newest}
            for scope, toolchains in (*alike, ("", "")):
                kept |= {job.id for job in newest_first(earlier, scope, toolchains)[:1]}
    return kept


class Lines(StorePart):
    def previous(self, job_id: str) -> str | None:
        """Find the job before it in its line."""
        with self._database.reading() as connection:
            for job in line_jobs(connection, jobs.c.id == job_id):
                return next((each.id for each in earlier_in_line(connection, job)), None)
        return None

    def latest(self) -> str | None:
        """Find the latest job that ran its programs to the end."""
        with self._database.reading() as connection:
            return next((job.id for job in line_jobs(connection, _HAS_ENDED, limit=1)), None)

    def baseline(self, job_id: str, wanted: BaselineFilter) -> tuple[str, str] | None:
        """Find a job's baseline, and why that excuses no failure, if so."""
        doubtful = None
        with self._database.reading() as connection:
            for job in line_jobs(connection, jobs.c.id == job_id):
                for found, doubt in _baselines(connection, job, wanted):
                    if not doubt:
                        return found.id, ""
                    doubtful = doubtful or (found.id, doubt)
        return doubtful

    def remember(self, wanted: BaselineFilter) -> None:
        """Note how a gate asks for its baseline, so that `gc` keeps what it would find next."""
        now = time.time()
        is_old = baseline_searches.c.used_at < now - _SEARCH_REMEMBERED
        with self._database.writing() as connection:
            connection.execute(sa.delete(baseline_searches).where(is_old))
            connection.execute(
                self._database.insert_or_replace(baseline_searches),
                {"filter": wanted.model_dump_json(), "used_at": now},
            )
