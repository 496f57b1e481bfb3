"""Remove old jobs altogether, with their verdicts and their times."""

import time
from typing import Any

import sqlalchemy as sa

from ireefleet.store import schema
from ireefleet.store.database import Database
from ireefleet.store.kept_jobs import KeptJobs
from ireefleet.store.schema import device_events, jobs
from ireefleet_jobs.results.administration import Retention

_BATCH = 500
_OF_A_JOB = [table for table in schema.metadata.sorted_tables if "job_id" in table.c]


def remove_old_jobs(database: Database, retention: Retention, kept: KeptJobs) -> int:
    """Gives how many went. It also finishes with those whose removal was cut short."""
    age = retention.results_older_than
    cutoff = 0.0 if age is None else time.time() - age
    is_old = (jobs.c.finished_at <= cutoff) & jobs.c.id.not_in(kept)
    with database.reading() as connection:
        query = sa.select(jobs.c.id).where(is_old | jobs.c.is_removed)
        job_ids = connection.scalars(query.order_by(jobs.c.submitted_at)).all()
    if retention.dry_run:
        return len(job_ids)
    removed = sum(_remove(database, job_id, is_old) for job_id in job_ids)
    if age is not None:
        _delete(database, device_events, device_events.c.at <= cutoff)
    return removed


def _remove(database: Database, job_id: str, is_old: sa.ColumnElement[bool]) -> bool:
    """It is hidden first, so that nobody reads a part of it. False if it is wanted after all."""
    job = sa.select(jobs.c.id).filter_by(id=job_id)
    with database.writing_in_the_background() as connection:
        connection.execute(job.with_for_update())  # A pin or a retry now waits, or came first.
        if not connection.scalar(job.where(is_old | jobs.c.is_removed)):
            return False
        hiding = sa.update(jobs).filter_by(id=job_id)
        connection.execute(hiding.values(is_removed=True, submission_key=job_id))
    for table in _OF_A_JOB:
        _delete(database, table, table.c.job_id == job_id)
    with database.writing_in_the_background() as connection:
        connection.execute(sa.delete(jobs).filter_by(id=job_id))
    return True


def _delete(database: Database, table: sa.Table, condition: sa.ColumnElement[bool]) -> None:
    key: Any = sa.tuple_(*table.primary_key)
    batch = sa.select(*table.primary_key).where(condition).limit(_BATCH).correlate(None)
    while True:
        with database.writing_in_the_background() as connection:
            if connection.execute(sa.delete(table).where(key.in_(batch))).rowcount < _BATCH:
                return
