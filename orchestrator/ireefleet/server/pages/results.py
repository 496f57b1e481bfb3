"""One result, and the files behind it."""

from typing import Any

from fastapi import APIRouter, Request, Response

from ireefleet.reports.evidence import LEVELS, excerpt_of, pictures_of
from ireefleet.server.api import Caller, DigestInPath
from ireefleet.server.browsers import show
from ireefleet.server.downloads import attachment
from ireefleet_jobs.base.errors import NotFoundError
from ireefleet_jobs.protocol.steps.importing import ImportRequest

router = APIRouter()


@router.get("/results/{result_id}")
def result_page(request: Request, service: Caller, result_id: str) -> Response:
    records, open = service.store.records, service.store.artifacts.open
    (job_id, result), work = records.result(result_id), []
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
        job=service.summary(job_id),
        result=result,
        attempts=service.logs(result_id),
        has_reproducer=any(isinstance(each.request, ImportRequest) for each in work),
        levels=LEVELS,
        **evidence,
    )


@router.get("/results/{result_id}/reproducer")
def reproducer(service: Caller, result_id: str) -> Response:
    return attachment(service.reproducer(result_id), f"repro-{result_id}.zip")


@router.get("/artifacts/{digest}")
def artifact(service: Caller, digest: DigestInPath, name: str = "artifact") -> Response:
    return attachment(service.chunks(digest), name[:200])
