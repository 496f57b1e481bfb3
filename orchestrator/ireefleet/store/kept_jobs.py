"""The jobs that nothing is removed from."""

import time
from typing import Any

import sqlalchemy as sa

from ireefleet.store.database import Database
from ireefleet.store.job_holds import IS_HELD
from ireefleet.store.jobs import IS_OPEN
from ireefleet.store.lines import baselines_to_keep
from ireefleet.store.schema import explanations, jobs, results

KeptJobs = sa.CompoundSelect[Any]
"""A query for their ids."""


def kept_jobs(database: Database) -> KeptJobs:
    """Build the query for one run of `gc`: open, held and pinned jobs, and baselines.

    Their trials and their explanations stay with them, and so does a job while it is explained.
    The baselines are found once, as that reads many results. A job that ends later may be a new
    one, so it stays too.
    """
    began = time.time()
    is_busy = IS_OPEN | IS_HELD
    with database.reading() as connection:
        busy = connection.execute(sa.select(*jobs.c["id", "number"]).where(is_busy)).all()
        baselines = baselines_to_keep(connection, [job.number for job in busy])
    found = sorted({*baselines, *(job.id for job in busy)})
    was_found = jobs.c.id.in_(sa.bindparam("found", found, expanding=True, literal_execute=True))
    is_kept = is_busy | jobs.c.is_pinned | was_found | (jobs.c.finished_at > began)
    own = sa.select(sa.select(jobs.c.id).where(is_kept).cte("kept").c.id)
    at_work = sa.select(sa.select(jobs.c.id).where(is_busy).cte("at_work").c.id)
    children = jobs.alias()
    explained = explanations.join(results, results.c.id == explanations.c.result_id)
    return sa.union(
        own,
        sa.select(children.c.id).where(children.c.parent.in_(own)),
        sa.select(explanations.c.job_id).select_from(explained).where(results.c.job_id.in_(own)),
        sa.select(results.c.job_id)
        .select_from(explained)
        .where(explanations.c.job_id.in_(at_work)),
    )
