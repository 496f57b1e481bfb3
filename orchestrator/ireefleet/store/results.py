"""Writing results, each with its trend against the earlier runs of its user's job."""

import hashlib
import json
import time
from collections.abc import Iterable

import sqlalchemy as sa

from ireefleet.store.database import Database, Row, in_batches
from ireefleet.store.history import record_timings
from ireefleet.store.labels import has_any_key
from ireefleet.store.schema import jobs, results, series
from ireefleet_jobs.base.faults import Failure
from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.planning.flow import Verdict
from ireefleet_jobs.results.pairing import UNNAMED
from ireefleet_jobs.results.report import Result
from ireefleet_jobs.results.triage import REMEMBERED_RUNS, PastOutcome, says_nothing, trend_of
from ireefleet_jobs.spec.labels import EXPERIMENTS, REMATCH_OF

_EARLIER = jobs.alias()
_NAMESAKES = sa.exists().where(
    _EARLIER.c.name == jobs.c.name, _EARLIER.c.submitted_at < jobs.c.submitted_at
)
_OF_FORMAT_1 = _EARLIER.c.origin.is_(None)
_IS_OWN = _EARLIER.c.submitter == jobs.c.submitter
_ABOUT_JOBS = sa.select(
    *jobs.c["id", "name", "submitter", "origin", "submitted_at", "round"],
    _NAMESAKES.where(_IS_OWN, _OF_FORMAT_1 | (_EARLIER.c.origin == jobs.c.origin)).label("has_run"),
    has_any_key(REMATCH_OF).label("is_rematch"),
    has_any_key(*EXPERIMENTS).label("is_experiment"),
).where(jobs.c.id.in_(sa.bindparam("ids", expanding=True)))
_SHARES_A_PAST = sa.select(_NAMESAKES.where(_OF_FORMAT_1, ~_IS_OWN)).where(
    jobs.c.id == sa.bindparam("job")
)
_STORED = sa.select(results.c.id).where(results.c.id.in_(sa.bindparam("ids", expanding=True)))
_RECENT = sa.select(*series.c["key", "recent"]).where(
    series.c.key.in_(sa.bindparam("keys", expanding=True))
)
_ADD = sa.insert(results)


def add_results(
    database: Database, connection: sa.Connection, verdicts: Iterable[tuple[str, Verdict]]
) -> None:
    """Each with its job's id. The first for a position stands, so resuming a job doubles nothing.

    The caller has locked the jobs' rows, so nobody else adds to them meanwhile.
    """
    for batch in in_batches(verdicts):
        new: dict[str, tuple[str, Verdict]] = {}
        for job_id, verdict in batch:
            new.setdefault(_hash(job_id, verdict.position), (job_id, verdict))
        for id in connection.scalars(_STORED, {"ids": list(new)}):
            del new[id]
        if new:
            job_ids = list({job_id for job_id, _ in new.values()})
            about = {row.id: row for row in connection.execute(_ABOUT_JOBS, {"ids": job_ids})}
            placed = {id: (about[job_id], verdict) for id, (job_id, verdict) in new.items()}
            dated = _with_trends(database, connection, placed)
            connection.execute(_ADD, [_row(*new[each.id], each) for each in dated])
            record_timings(database, connection, ((*placed[each.id], each) for each in dated))


def add_bare_result(connection: sa.Connection, job_id: str, failure: Failure) -> None:
    """One that stands for the whole of a job, where not even its cases can be told."""
    result = Result(
        id=_hash(job_id, ""),
        program="job",
        case=None,
        target="-",
        step=Step.IMPORT.value,
        outcome=failure.outcome.value,
        message=failure.message,
        code=failure.code.value,
        owner=failure.policy.owner,
    )
    connection.execute(_ADD, _row(job_id, Verdict("", result), result))


def _with_trends(
    database: Database, connection: sa.Connection, verdicts: dict[str, tuple[Row, Verdict]]
) -> list[Result]:
    keys = {
        id: _series_keys((job.submitter, job.origin or "", job.name), verdict)
        for id, (job, verdict) in verdicts.items()
    }
    recent = _read_series(connection, {key for pair in keys.values() for key in pair})
    unseen = {id: each for id, each in verdicts.items() if keys[id][0] not in recent}
    recent = _series_of_format_1(connection, unseen, keys) | recent
    dated, changed = [], set()
    for id, (job, verdict) in verdicts.items():
        result, trend, (own, whole) = verdict.result, None, keys[id]
        of_the_build = [
            s for s in recent.get(whole, ()) if s.failure and not s.failed_after(Step.COMPILE)
        ]
        seen = sorted({*recent.get(own, ()), *of_the_build})
        earlier = [each for each in seen if each.at < job.submitted_at]
        if not says_nothing(result, earlier):
            now = PastOutcome.of(result, verdict.fingerprint, job.submitted_at + job.round * 1e-6)
            since = seen[len(earlier) :]
            trend = trend_of(result, now, earlier, is_first_run=not job.has_run, since=since)
            if not job.is_experiment:  # What a pull request broke is not fixed by the next nightly.
                recent[own] = sorted([*recent.get(own, ()), now])[-REMEMBERED_RUNS:]
                changed.add(own)
        dated.append(result.replace(id=id, trend=trend))
    if changed:
        updates = [
            {"key": key, "recent": json.dumps(recent[key]), "updated_at": time.time()}
            for key in sorted(changed)
        ]
        connection.execute(database.insert_or_replace(series), updates)
    return dated


def _read_series(connection: sa.Connection, keys: set[str]) -> dict[str, list[PastOutcome]]:
    rows = connection.execute(_RECENT, {"keys": list(keys)}) if keys else ()
    return {key: [PastOutcome(*each) for each in json.loads(text)] for key, text in rows}


def _series_of_format_1(
    connection: sa.Connection,
    verdicts: dict[str, tuple[Row, Verdict]],
    keys: dict[str, tuple[str, str]],
) -> dict[str, list[PastOutcome]]:
    """Under today's keys. Those went by the job's name alone, so one that users shared is void."""
    renamed = {
        new: (old, job.id)
        for id, (job, verdict) in verdicts.items()
        if job.has_run
        for new, old in zip(keys[id], _series_keys((job.name,), verdict), strict=True)
    }
    found = _read_series(connection, {old for old, _ in renamed.values()})
    job_ids = {job_id for old, job_id in renamed.values() if old in found}
    own = {id for id in job_ids if not connection.scalar(_SHARES_A_PAST, {"job": id})}
    return {new: found[old] for new, (old, id) in renamed.items() if old in found and id in own}


def _series_keys(job: tuple[str, ...], verdict: Verdict) -> tuple[str, str]:
    """Its own, and that of a failure which came before the program's cases were known."""
    result = verdict.result
    whole = (*job, result.program, result.column)
    case = "" if result.case in (None, UNNAMED) else str(result.case)
    return _hash(*whole, case, verdict.site), _hash(*whole, "", "")


def _hash(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


def _row(job_id: str, verdict: Verdict, result: Result) -> dict[str, object]:
    return {
        "id": result.id,
        "job_id": job_id,
        "position": verdict.position,
        "program": result.program,
        "target": result.target,
        "case_name": result.case or "",
        "outcome": result.outcome,
        "as_expected": result.as_expected,
        "task_ids": json.dumps(verdict.task_ids),
        "body": result.model_dump_json(exclude_defaults=True),
    }
