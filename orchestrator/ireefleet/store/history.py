"""Read results along their lines of history: for a job's trends, and for a case over many jobs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

import sqlalchemy as sa

from ireefleet.store.database import StorePart, in_batches
from ireefleet.store.definitions import has_labels
from ireefleet.store.lines import IS_IN_A_SUITE, Condition, earlier_in_line, line_jobs
from ireefleet.store.schema import jobs, replaced_results, results
from ireefleet_jobs.base.errors import UnavailableError
from ireefleet_jobs.base.outcomes import Outcome, is_failure
from ireefleet_jobs.changes.history import CaseHistory, Series, case_histories, time_series
from ireefleet_jobs.changes.lines import REMEMBERED_RUNS, JobResults, LineJob, with_trends
from ireefleet_jobs.results.filters import CaseFilter
from ireefleet_jobs.results.pairing import UNNAMED
from ireefleet_jobs.results.report import Result
from ireefleet_jobs.spec.labels import is_experiment, parse_labels

MOST_RUNS = 200
_MOST_JOBS, _MOST_READ = 1000, 20_000
_HAS_FAILED = results.c.outcome.in_([each.value for each in Outcome if is_failure(each)])
_REWRITE = sa.update(results).where(results.c.id == sa.bindparam("result"))


def outdate_later_trends(connection: sa.Connection, job_id: str) -> None:
    """A job has ended or is reopened, which changes what the later jobs of its suite go by."""
    job = connection.execute(sa.select(*jobs.c["suite", "number"]).filter_by(id=job_id)).one()
    later = sa.select(jobs.c.id).filter_by(suite=job.suite).where(jobs.c.number >= job.number)
    # Waiting for their locks could deadlock. One that is locked is being retried or removed.
    traced = later.where(jobs.c.previous.is_not(None)).with_for_update(skip_locked=True)
    if job.suite and (ids := connection.scalars(traced).all()):
        connection.execute(sa.update(jobs).where(jobs.c.id.in_(ids)).values(previous=None))


class History(StorePart):
    def trace(self, job_id: str) -> tuple[str | None, dict[str, Result]]:
        """Work out a job's trends, unless they are stored. A finished job's are then stored.

        Gives the job before it, and the results whose stored form was out of date. Readers do this,
        and not the scheduler, since it may take long for a large job.
        """
        with self._database.reading() as connection:
            state = connection.execute(sa.select(jobs).filter_by(id=job_id)).one()
            untraced = line_jobs(connection, jobs.c.id == job_id) if state.previous is None else []
            if not untraced:
                return state.previous or None, {}
            previous, changed = _trace(connection, untraced[0])
        if state.finished_at is not None:
            with suppress(UnavailableError):  # A full disk must not keep anybody from reading.
                self._store_trends(job_id, state.round, previous or "", changed)
        return previous, {result.id: result for result in changed}

    def _store_trends(self, job_id: str, round: int, previous: str, changed: list[Result]) -> None:
        unchanged = sa.update(jobs).filter_by(id=job_id, round=round)
        for batch in in_batches(changed):
            bodies = [
                {"result": each.id, "body": each.model_dump_json(exclude_defaults=True)}
                for each in batch
            ]
            with self._database.writing() as connection:
                if connection.execute(unchanged.values(previous=None)).rowcount:
                    connection.execute(_REWRITE, bodies)
        self._database.write(unchanged.values(previous=previous))

    def verdicts(self, wanted: CaseFilter, user: str, near: str | None = None) -> list[CaseHistory]:
        """Give a history for each case and line. `near` keeps to the suite and branch of a job."""
        return [
            history
            for case, line, is_cut_short in self._lines(wanted, user, sa.true(), near)
            for history in case_histories(line, is_cut_short=is_cut_short)
            if _is_wanted(history, case, wanted.target)
        ]

    def times(self, wanted: CaseFilter, user: str) -> list[Series]:
        return [
            series
            for case, line, _ in self._lines(wanted, user, results.c.is_timed == sa.true())
            for series in time_series(line)
            if _is_wanted(series, case, wanted.target)
        ]

    def programs(self, *, are_timed: bool = False, limit: int = 1000) -> list[str]:
        """List their names. It hops through an index, and so never reads all their results."""
        following = sa.select(results.c.program).where(
            results.c.program > sa.bindparam("last"),
            sa.exists().where(jobs.c.id == results.c.job_id, IS_IN_A_SUITE),
            results.c.is_timed == sa.true() if are_timed else sa.true(),
        )
        following = following.order_by(results.c.program).limit(1)
        names: list[str] = []
        with self._database.reading() as connection:
            while len(names) < limit and (
                name := connection.scalar(following, {"last": names[-1] if names else ""})
            ):
                names.append(name)
        return names

    def _lines(
        self, wanted: CaseFilter, user: str, kind: Condition, near: str | None = None
    ) -> Iterator[tuple[str | None, list[JobResults], bool]]:
        """Yield the case that is meant, each line's results, and whether the line goes further."""
        labels = parse_labels(wanted.label)
        conditions = [has_labels(labels)]
        if wanted.submitter:
            conditions.append(jobs.c.submitter == wanted.submitter)
        with self._database.reading() as connection:
            for job in line_jobs(connection, jobs.c.id == near) if near else ():
                conditions += [jobs.c.suite == job.suite, jobs.c.branch == job.branch]
                conditions.append(~jobs.c.is_experiment | (jobs.c.id == near))
            for program, case in _readings_of(wanted.name):
                fits = kind & (results.c.program == program)
                if case:
                    fits &= results.c.case_name.in_([case, "", UNNAMED])
                has_one = sa.exists().where(results.c.job_id == jobs.c.id, fits)
                limit = _MOST_JOBS // 20 if near else _MOST_JOBS
                if found := line_jobs(connection, has_one, *conditions, limit=limit):
                    break
            else:
                return
            if not is_experiment(labels):
                found = [job for job in found if not job.is_experiment] or found
            lines = defaultdict[tuple[str, ...], list[LineJob]](list)
            for job in sorted(found, key=lambda job: (job.place, job.number), reverse=True):
                lines[job.line].append(job)
            for line in sorted(lines.values(), key=lambda line: _prominence(line, user)):
                latest = _read_results(connection, [line[0].id], fits)[line[0].id]
                shown = line[: min(MOST_RUNS, 1 + _MOST_READ // len(lines) // max(1, len(latest)))]
                by_job = _read_results(connection, [job.id for job in shown], fits)
                is_cut_short = len(shown) < len(line) or len(found) == limit
                yield case, [(job, by_job[job.id]) for job in shown], is_cut_short


def _trace(connection: sa.Connection, job: LineJob) -> tuple[str | None, list[Result]]:
    """Work out trends, for the programs that fail now, did of late, or have a trend already."""
    earlier = earlier_in_line(connection, job)
    is_own = (jobs.c.suite == job.suite) & (jobs.c.submitter == job.submitter)
    own = line_jobs(connection, is_own, jobs.c.number < job.number, limit=REMEMBERED_RUNS)
    recent_ids = {each.id for each in (*earlier[:REMEMBERED_RUNS], *own)}
    bodies = connection.scalars(sa.select(replaced_results.c.body).filter_by(job_id=job.id))
    replaced = [Result.model_validate_json(body) for body in bodies]
    has_trend = (results.c.job_id == job.id) & results.c.body.contains('"trend":')
    troubled = sa.select(results.c.program).distinct()
    troubled = troubled.where(results.c.job_id.in_([job.id, *recent_ids]), _HAS_FAILED | has_trend)
    programs = {*connection.scalars(troubled), *(each.program for each in replaced)}

    @cache
    def results_of(id: str) -> list[Result]:
        fitting = (results.c.program.in_(batch) for batch in in_batches(programs))
        return [each for fits in fitting for each in _read_results(connection, [id], fits)[id]]

    stored = results_of(job.id)
    recent = [*replaced, *(result for id in recent_ids for result in results_of(id))]
    traced = with_trends(job, stored, ((each, results_of(each.id)) for each in earlier), recent)
    changed = [new for old, new in zip(stored, traced, strict=True) if new != old]
    return earlier[0].id if earlier else None, changed


def _read_results(
    connection: sa.Connection, job_ids: Sequence[str], fits: Condition
) -> dict[str, list[Result]]:
    query = sa.select(*results.c["job_id", "position", "body"])
    rows = connection.execute(query.where(results.c.job_id.in_(job_ids), fits))
    found: dict[str, list[Result]] = {id: [] for id in job_ids}
    for row in sorted(rows, key=lambda row: row.position):
        found[row.job_id].append(Result.model_validate_json(row.body))
    return found


def _readings_of(name: str) -> Iterator[tuple[str, str | None]]:
    """Yield each way to read a name as a program or as PROGRAM/CASE. Both may have slashes."""
    yield name, None
    for index in reversed(range(len(name))):
        if name[index] == "/":
            yield name[:index], name[index + 1 :]


def _is_wanted(found: CaseHistory | Series, case: str | None, target: str | None) -> bool:
    targets = (None, found.target, found.target.partition(" [")[0])
    return case in (None, found.case) and target in targets


def _prominence(line: Sequence[LineJob], user: str) -> tuple[bool, bool, int]:
    """Put first the lines of a branch's speakers, then the user's own, then the longest."""
    return not line[0].is_speaker, line[0].submitter != user, -len(line)
