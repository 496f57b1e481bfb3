"""Gather what shows a failure, for its page and for a report in one file."""

from collections.abc import Callable
from functools import cache, partial

from ireefleet.reports.evidence import excerpt_of, pictures_of
from ireefleet.reports.wording import urgency
from ireefleet.service.explaining import explanations_in
from ireefleet.store import Store
from ireefleet_jobs.base.errors import NotFoundError
from ireefleet_jobs.base.outcomes import FINE, Outcome
from ireefleet_jobs.results.evidence import Evidence
from ireefleet_jobs.results.explanation import Explanations
from ireefleet_jobs.results.report import Result

_MOST_RESULTS, _MOST_BYTES = 1000, 12 << 20
"""A report that is to be mailed must stay small."""


def evidence_of(store: Store, result: Result) -> Evidence:
    return _evidence_of(store, result, partial(explanations_in, store))


def _evidence_of(
    store: Store, result: Result, read_explanations: Callable[[str], Explanations]
) -> Evidence:
    found = Evidence(result=result.id, attempts=store.records.attempts_of_result(result.id) or [])
    if job_id := store.records.latest_to_explain(result.id):
        own = (e for e in read_explanations(job_id).explanations if e.result == result.id)
        found = found.replace(explanation=next(own, None))
    try:
        work, open = store.records.work_behind(result.id), store.artifacts.open
        excerpt, pictures = excerpt_of(result, work, open), pictures_of(result, work, open)
    except NotFoundError:
        return found.replace(is_gone=True)
    return found.replace(excerpt=excerpt, pictures=pictures)


def evidence_of_job(store: Store, job_id: str) -> list[Evidence]:
    """For the results that did not end well, the most urgent first."""
    results = store.views.report(job_id).results
    failed = (each for each in results if each.outcome not in (*FINE, Outcome.CANCELLED))
    found, size = [], 0
    read_explanations = cache(partial(explanations_in, store))  # One job explains many results.
    for result in sorted(failed, key=urgency)[:_MOST_RESULTS]:
        found.append(evidence := _evidence_of(store, result, read_explanations))
        if (size := size + len(evidence.model_dump_json())) > _MOST_BYTES:
            break
    return found
