"""One result, and the files behind it."""

import shlex
from typing import Any

from fastapi import APIRouter, Request, Response

from ireefleet.reports.evidence import LEVELS, excerpt_of, pictures_of
from ireefleet.server.api.common import Caller, DigestInPath
from ireefleet.server.browsers import go_to, show
from ireefleet.server.downloads import attachment
from ireefleet.server.pages.common import PROVEN
from ireefleet.service.service import FleetService
from ireefleet_jobs.base.errors import NotFoundError
from ireefleet_jobs.base.outcomes import is_failure
from ireefleet_jobs.protocol.steps.importing import ImportRequest
from ireefleet_jobs.results.administration import CaseFilter
from ireefleet_jobs.results.explanation import ExplainSettings
from ireefleet_jobs.results.pairing import has_no_case_name
from ireefleet_jobs.results.report import JobSummary, Result
from ireefleet_jobs.spec.labels import BRANCH

router = APIRouter()


@router.get("/results/{result_id}")
def result_page(request: Request, service: Caller, result_id: str) -> Response:
    records, open = service.store.records, service.store.artifacts.open
    (job_id, result), work = records.result(result_id), []
    job = service.summary(job_id)
    evidence: dict[str, Any]
    try:
        work = records.work_behind(result_id)
        evidence = {
            "excerpt": excerpt_of(result, work, open),
            "pictures": pictures_of(result, work, open),
        }
    except NotFoundError:
        evidence = {"gone": "Its files are no longer in the store. Run the job again to see more."}
    return show(
        request,
        "result",
        job=job,
        result=result,
        attempts=service.logs(result_id),
        has_reproducer=any(isinstance(each.request, ImportRequest) for each in work),
        levels=LEVELS,
        can_be_explained=is_failure(result.outcome),
        **_explanation_of(service, result_id),
        **_history_of(service, job, result),
        **evidence,
    )


def _history_of(service: FleetService, job: JobSummary, result: Result) -> dict[str, Any]:
    """On its job's branch, if that has one."""
    name = result.program if has_no_case_name(result) else f"{result.program}/{result.case}"
    query = {"name": name, "target": result.stated_column, "submitter": job.submitter}
    labels = [f"{BRANCH}={job.labels[BRANCH]}"] if BRANCH in job.labels else []
    found = service.store.case_histories.find(CaseFilter.of(query | {"label": labels}), "")
    own = (each for each in found if any(run.result == result.id for run in each.runs))
    if not (history := next(own, None)) or len(history.runs) < 2:
        return {}
    return {"history": history, "history_query": query | {"label": shlex.join(labels)}}


def _explanation_of(service: FleetService, result_id: str) -> dict[str, Any]:
    if not (job_id := service.store.records.latest_to_explain(result_id)):
        return {}
    search, found = service.summary(job_id), service.explanations(job_id).explanations
    is_live = not search.state.is_finished
    return {
        "search": search,
        "is_live": is_live,
        "progress": service.progress(job_id) if is_live else None,
        "explanation": next((each for each in found if each.result == result_id), None),
    }


@router.post("/results/{result_id}/explain", dependencies=PROVEN)
def explain(service: Caller, result_id: str) -> Response:
    """A second click finds the first one's job: by its key if it is that quick, or else open."""
    result = service.store.records.result(result_id)[1]
    latest = service.store.records.latest_to_explain(result.id)
    if not latest or service.summary(latest).state.is_finished:
        service.explain(ExplainSettings(reference=result.id), f"explain {result.id} after {latest}")
    return go_to(f"/results/{result.id}#explanation")


@router.get("/results/{result_id}/reproducer")
def reproducer(service: Caller, result_id: str) -> Response:
    return attachment(service.reproducer(result_id), f"repro-{result_id}.zip")


@router.get("/artifacts/{digest}")
def artifact(service: Caller, digest: DigestInPath, name: str = "artifact") -> Response:
    return attachment(service.chunks(digest), name[:200])
