"""Verdicts that wait for a time or a rank. They become results if their job ends first."""

from collections.abc import Iterable
from functools import cache

import sqlalchemy as sa
from pydantic import TypeAdapter

from ireefleet.store.database import Database
from ireefleet.store.results import add_results
from ireefleet.store.schema import provisional_results, results
from ireefleet_jobs.planning.flow import Verdict


@cache
def _verdict_json() -> TypeAdapter[Verdict]:
    return TypeAdapter(Verdict)


def add_provisional(
    database: Database, connection: sa.Connection, job_id: str, verdicts: Iterable[Verdict]
) -> None:
    """Store verdicts, each in place of any earlier one for its position."""
    latest = {verdict.position: verdict for verdict in verdicts}
    rows = [
        {"job_id": job_id, "position": position, "body": _verdict_json().dump_json(each).decode()}
        for position, each in latest.items()
    ]
    if rows:
        connection.execute(database.insert_or_replace(provisional_results), rows)


def promote_provisional(connection: sa.Connection, job_id: str) -> None:
    """Make results of the verdicts that have none yet. Their rows stay, to tell a retry which."""
    own = provisional_results.c.job_id == job_id
    decided = sa.select(results.c.position).filter_by(job_id=job_id)
    is_decided = provisional_results.c.position.in_(decided)
    connection.execute(sa.delete(provisional_results).where(own, is_decided))
    bodies = connection.scalars(sa.select(provisional_results.c.body).where(own)).all()
    verdicts = (_verdict_json().validate_json(body) for body in bodies)
    add_results(connection, ((job_id, verdict) for verdict in verdicts))


def was_promoted(job_id: str) -> sa.ColumnElement[bool]:
    """Whether a result of this finished job is only what was known when the job ended early."""
    positions = sa.select(provisional_results.c.position).filter_by(job_id=job_id)
    return results.c.position.in_(positions)


def drop_provisional(connection: sa.Connection, job_id: str) -> None:
    connection.execute(sa.delete(provisional_results).filter_by(job_id=job_id))
