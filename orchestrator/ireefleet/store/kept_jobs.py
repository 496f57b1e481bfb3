"""The jobs that nothing is removed from."""

import sqlalchemy as sa

from ireefleet.store.baselines import latest_of_each_branch
from ireefleet.store.jobs import IS_OPEN
from ireefleet.store.schema import explanations, jobs, results

_FOR_THEIR_OWN_SAKE = sa.union(
    sa.select(jobs.c.id).where(IS_OPEN | jobs.c.is_pinned), latest_of_each_branch()
).cte("kept")
_OWN = sa.select(_FOR_THEIR_OWN_SAKE.c.id)
_CHILDREN = jobs.alias()

KEPT_JOBS = sa.union(
    _OWN,
    sa.select(_CHILDREN.c.id).where(_CHILDREN.c.parent.in_(_OWN)),
    sa.select(explanations.c.job_id)
    .join(results, results.c.id == explanations.c.result_id)
    .where(results.c.job_id.in_(_OWN)),
)
"""The ids of open jobs, pinned jobs and baselines, with their trials and their explanations."""
