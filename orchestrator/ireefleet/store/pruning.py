"""Remove the tasks, attempts and logs of old jobs. Their results, times and the metrics stay."""

import time

import sqlalchemy as sa

from ireefleet.store.database import Database
from ireefleet.store.kept_jobs import KeptJobs
from ireefleet.store.schema import attempts, job_tasks, jobs, lease, task_artifacts, tasks
from ireefleet_jobs.results.administration import Retention

_BATCH = 500


def prune_logs(database: Database, retention: Retention, kept: KeptJobs) -> int:
    """Gives how many tasks went. One that a newer job shares stays, and so stays cached."""
    ages = (retention.logs_older_than, retention.results_older_than)
    if (age := min((each for each in ages if each is not None), default=None)) is None:
        return 0
    is_recent = (jobs.c.finished_at > time.time() - age) | jobs.c.id.in_(kept)
    is_wanted = sa.exists().where(
        job_tasks.c.task_id == tasks.c.id, jobs.c.id == job_tasks.c.job_id, is_recent
    )
    # The last task stays, or its id would be handed out again while old results still name it.
    last_id = sa.select(sa.func.max(tasks.alias().c.id)).scalar_subquery()
    old = sa.select(tasks.c.id).where(
        tasks.c.state.in_(["done", "cancelled"]), tasks.c.id < last_id, ~is_wanted
    )
    count, after = 0, 0
    while True:
        with database.reading() as connection:
            following = old.where(tasks.c.id > after).order_by(tasks.c.id).limit(_BATCH)
            if not (batch := connection.scalars(following).all()):
                return count
        after = batch[-1]
        count += (
            len(batch) if retention.dry_run else _remove(database, old.where(tasks.c.id.in_(batch)))
        )


def _remove(database: Database, chosen: sa.Select[int]) -> int:
    with database.writing_in_the_background() as connection:
        # With the scheduler shut out, look again: it may have given one of them to a new job.
        connection.execute(sa.select(lease.c.id).with_for_update())
        ids = connection.scalars(chosen).all()
        for table in (attempts, job_tasks, task_artifacts):
            connection.execute(sa.delete(table).where(table.c.task_id.in_(ids)))
        connection.execute(sa.delete(tasks).where(tasks.c.id.in_(ids)))
    return len(ids)
