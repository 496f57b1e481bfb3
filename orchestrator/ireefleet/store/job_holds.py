"""Holds keep `gc` from the jobs that commands wait for, until those have fetched their files."""

import time

import sqlalchemy as sa

from ireefleet.store.database import Database
from ireefleet.store.schema import job_holds, jobs
from ireefleet_jobs.results.administration import HOLD_LASTS

# A command takes its hold before it submits, since a job may end before its id is back.
IS_HELD = sa.exists().where(
    job_holds.c.until > sa.bindparam("now", callable_=time.time, type_=sa.Double),
    (job_holds.c.job_id == jobs.c.id)
    | ((job_holds.c.submitter == jobs.c.submitter) & (job_holds.c.since <= jobs.c.submitted_at)),
)


class JobHolds:
    def __init__(self, database: Database) -> None:
        self._database = database

    def renew(self, holder: str, submitter: str, job_id: str | None) -> None:
        """Begin a hold, or make it last longer. Those that have run out are dropped."""
        now = time.time()
        key = {"holder": holder, "submitter": submitter}
        lasting = {"job_id": job_id, "until": now + HOLD_LASTS}
        with self._database.writing() as connection:
            self._database.lock_artifacts(connection)
            connection.execute(
                self._database.insert_new(job_holds), {**key, **lasting, "since": now}
            )
            connection.execute(sa.update(job_holds).filter_by(**key).values(lasting))
            connection.execute(sa.delete(job_holds).where(job_holds.c.until < now))

    def release(self, holder: str, submitter: str) -> None:
        with self._database.writing() as connection:
            connection.execute(sa.delete(job_holds).filter_by(holder=holder, submitter=submitter))
