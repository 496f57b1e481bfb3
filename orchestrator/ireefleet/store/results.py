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
_ABOUT_JOB = sa.select(
    jobs.c.name,
    ~sa.exists().where(
        _EARLIER.c.name == jobs.c.name, _EARLIER.c.submitted_at < jobs.c.submitted_at
    ),
).where(jobs.c.id == sa.bindparam("job"))
_STORED = sa.select(results.c.id).where(results.c.id.in_(sa.bindparam("ids", expanding=True)))
_RECENT = sa.select(series).where(series.c.key.in_(sa.bindparam("keys", expanding=True)))
_ADD = sa.insert(results)


def add_results(
    database: Database, connection: sa.Connection, job_id: str, verdicts: Iterable[Verdict]
) -> None:
    """The first verdict for a position stands, so resuming a job doubles nothing.

    The caller has locked the job's row, so nobody else adds to it meanwhile.
    """
    for batch in in_batches(verdicts):
        new = {_hash(job_id, each.position): each for each in reversed(batch)}
        for id in connection.scalars(_STORED, {"ids": list(new)}):
            del new[id]
        if new:
            dated = _with_trends(database, connection, job_id, new)
            connection.execute(_ADD, [_row(job_id, new[id], each) for id, each in dated.items()])
            record_timings(database, connection, job_id, dated.values())


def _with_trends(
    database: Database, connection: sa.Connection, job_id: str, verdicts: dict[str, Verdict]
) -> dict[str, Result]:
    name, is_first_run = connection.execute(_ABOUT_JOB, {"job": job_id}).one()
    keys = {id: _series_keys(name, verdict) for id, verdict in verdicts.items()}
    rows = connection.execute(_RECENT, {"keys": list({k for pair in keys.values() for k in pair})})
    recent = {key: [Sighting(*each) for each in json.loads(text)] for key, text in rows}
    dated, changed, now = {}, {}, round(time.time(), 3)
    for id, verdict in verdicts.items():
        result, trend, (own, whole) = verdict.result, None, keys[id]
        of_the_build = [
            s for s in recent.get(whole, ()) if s.failure and not s.failed_after(Step.COMPILE)
        ]
        if not says_nothing(result, earlier := sorted({*recent.get(own, ()), *of_the_build})):
            sighting = Sighting.of(result, verdict.fingerprint, now)
            trend = trend_of(result, sighting, earlier, is_first_run=is_first_run)
            changed[own] = json.dumps([*recent.get(own, ()), sighting][-REMEMBERED_RUNS:])
        dated[id] = result.replace(id=id, trend=trend)
    if changed:
        updates = [{"key": key, "recent": changed[key]} for key in sorted(changed)]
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
