"""What a stored job was given: its definition, and the brief form of that."""

import sqlalchemy as sa

from ireefleet.store.schema import job_definitions, job_setups
from ireefleet_jobs.resolve.job import Job
from ireefleet_jobs.results.setup import Setup


def read_definition(connection: sa.Connection, job_id: str) -> Job:
    query = sa.select(job_definitions.c.body).filter_by(job_id=job_id)
    return Job.model_validate_json(connection.execute(query).scalar_one())


def read_setup(connection: sa.Connection, job_id: str) -> Setup:
    """A workflow's jobs, and those of format 1, have none stored."""
    if body := connection.scalar(sa.select(job_setups.c.body).filter_by(job_id=job_id)):
        return Setup.model_validate_json(body)
    return Setup.of(read_definition(connection, job_id))
