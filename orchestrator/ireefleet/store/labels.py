"""Jobs' labels, and the conditions that find jobs by them."""

from collections.abc import Iterable, Mapping

import sqlalchemy as sa

from ireefleet.store.database import in_batches
from ireefleet.store.schema import job_labels, jobs
from ireefleet_jobs.spec.labels import BRANCH, COMMIT


def add_labels(connection: sa.Connection, job_id: str, labels: Mapping[str, str]) -> None:
    if rows := [{"job_id": job_id, "key": key, "value": value} for key, value in labels.items()]:
        connection.execute(sa.insert(job_labels), rows)


def read_labels(connection: sa.Connection, job_ids: Iterable[str]) -> dict[str, dict[str, str]]:
    """Of each job: its branch and its commit first, and the others by their keys."""
    found: dict[str, dict[str, str]] = {job_id: {} for job_id in job_ids}
    for batch in in_batches(found):
        rows = connection.execute(sa.select(job_labels).where(job_labels.c.job_id.in_(batch)))
        for row in sorted(rows, key=lambda row: (row.key not in (BRANCH, COMMIT), row.key)):
            found[row.job_id][row.key] = row.value
    return found


def has_labels(labels: Mapping[str, str]) -> sa.ColumnElement[bool]:
    having = (
        jobs.c.id.in_(sa.select(job_labels.c.job_id).filter_by(key=key, value=value))
        for key, value in labels.items()
    )
    return sa.and_(sa.true(), *having)
