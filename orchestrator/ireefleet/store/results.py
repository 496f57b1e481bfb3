"""Writing results, each with its trend against the earlier runs of its job's name."""

import hashlib
import json
import time
from collections.abc import Iterable

import sqlalchemy as sa

from ireefleet.store.database import Database, in_batches
from ireefleet.store.history import record_timings
from ireefleet.store.schema import jobs, results, series
from ireefleet_jobs.outcomes import Step
from ireefleet_jobs.planning.cases import UNNAMED
from ireefleet_jobs.planning.flow import Verdict
from ireefleet_jobs.report import Result
from ireefleet_jobs.triage import REMEMBERED_RUNS, Sighting, says_nothing, trend_of

_EARLIER = jobs.alias()
_ABOUT_JOBS = sa.select(
    jobs.c.id,
    jobs.c.name,
    ~sa.exists().where(
        _EARLIER.c.name == jobs.c.name, _EARLIER.c.submitted_at < jobs.c.submitted_at
    ),
).where(jobs.c.id.in_(sa.bindparam("ids", expanding=True)))
_STORED = sa.select(results.c.id).where(results.c.id.in_(sa.bindparam("ids", expanding=True)))
_RECENT = sa.select(series).where(series.c.key.in_(sa.bindparam("keys", expanding=True)))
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
            dated = _with_trends(database, connection, new)
            connection.execute(_ADD, [_row(*new[each.id], each) for each in dated])
            record_timings(database, connection, ((new[each.id][0], each) for each in dated))


def _with_trends(
    database: Database, connection: sa.Connection, verdicts: dict[str, tuple[str, Verdict]]
) -> list[Result]:
    job_ids = list({job_id for job_id, _ in verdicts.values()})
    about = connection.execute(_ABOUT_JOBS, {"ids": job_ids}).all()
    names, first_runs = {row[0]: row[1] for row in about}, {row[0] for row in about if row[2]}
    keys = {id: _series_keys(names[job_id], each) for id, (job_id, each) in verdicts.items()}
    rows = connection.execute(_RECENT, {"keys": list({k for pair in keys.values() for k in pair})})
    recent = {key: [Sighting(*each) for each in json.loads(text)] for key, text in rows}
    dated, changed, now = [], set(), round(time.time(), 3)
    for id, (job_id, verdict) in verdicts.items():
        result, trend, (own, whole) = verdict.result, None, keys[id]
        of_the_build = [
            s for s in recent.get(whole, ()) if s.failure and not s.failed_after(Step.COMPILE)
        ]
        if not says_nothing(result, earlier := sorted({*recent.get(own, ()), *of_the_build})):
            sighting = Sighting.of(result, verdict.fingerprint, now)
            trend = trend_of(result, sighting, earlier, is_first_run=job_id in first_runs)
            recent[own] = [*recent.get(own, ()), sighting][-REMEMBERED_RUNS:]
            changed.add(own)
        dated.append(result.replace(id=id, trend=trend))
    if changed:
        updates = [{"key": key, "recent": json.dumps(recent[key])} for key in sorted(changed)]
        connection.execute(database.insert_or_replace(series), updates)
    return dated


def _series_keys(job_name: str, verdict: Verdict) -> tuple[str, str]:
    """Its own, and that of a failure which came before the program's cases were known."""
    result = verdict.result
    whole = (job_name, result.program, result.column)
    case = "" if result.case in (None, UNNAMED) else str(result.case)
    return _hash(*whole, case, verdict.site), _hash(*whole, "", "")


def _hash(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


def _row(job_id: str, verdict: Verdict, result: Result) -> dict[str, object]:
    return {
        "id": result.id,
        "job_id": job_id,
        "position": verdict.position,
        "outcome": result.outcome,
        "as_expected": result.as_expected,
        "task_ids": json.dumps(verdict.task_ids),
        "body": result.model_dump_json(exclude_defaults=True),
    }
