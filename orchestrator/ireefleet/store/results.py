"""Writing results."""

import hashlib
import json
from collections.abc import Iterable

import sqlalchemy as sa

from ireefleet.store.database import in_batches
from ireefleet.store.schema import results
from ireefleet_jobs.base.faults import Failure
from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.planning.flow import Verdict
from ireefleet_jobs.results.report import Result

_STORED = sa.select(results.c.id).where(results.c.id.in_(sa.bindparam("ids", expanding=True)))
_ADD = sa.insert(results)


def add_results(connection: sa.Connection, verdicts: Iterable[tuple[str, Verdict]]) -> None:
    """Each with its job's id. The first for a position stands, so resuming a job doubles nothing.

    The caller has locked the jobs' rows, so nobody else adds to them meanwhile.
    """
    for batch in in_batches(verdicts):
        new: dict[str, tuple[str, Verdict]] = {}
        for job_id, verdict in batch:
            new.setdefault(_id_of(job_id, verdict.position), (job_id, verdict))
        for id in connection.scalars(_STORED, {"ids": list(new)}):
            del new[id]
        if new:
            connection.execute(_ADD, [_row(id, *placed) for id, placed in new.items()])


def add_bare_result(connection: sa.Connection, job_id: str, failure: Failure) -> None:
    """One that stands for the whole of a job, where not even its cases can be told."""
    result = Result(
        program="job",
        case=None,
        target="-",
        step=Step.IMPORT.value,
        outcome=failure.outcome.value,
        message=failure.message,
        code=failure.code.value,
        owner=failure.policy.owner,
    )
    add_results(connection, [(job_id, Verdict("", result))])


def _id_of(job_id: str, position: str) -> str:
    return hashlib.sha256(f"{job_id}\0{position}".encode()).hexdigest()[:16]


def _row(id: str, job_id: str, verdict: Verdict) -> dict[str, object]:
    result = verdict.result.replace(id=id)
    return {
        "id": result.id,
        "job_id": job_id,
        "position": verdict.position,
        "program": result.program,
        "target": result.target,
        "case_name": result.case or "",
        "outcome": result.outcome,
        "as_expected": result.as_expected,
        "is_timed": result.timing is not None,
        "task_ids": json.dumps(verdict.task_ids),
        "body": result.model_dump_json(exclude_defaults=True),
    }
