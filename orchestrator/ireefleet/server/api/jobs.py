"""Jobs and their results."""

import time
from typing import Annotated

import anyio
from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool

from ireefleet.server.api.common import BYTES, Caller, Holder, Key
from ireefleet.server.downloads import attachment
from ireefleet_jobs.protocol.records import JobRecord
from ireefleet_jobs.results.administration import (
    JobFilter,
    JobHold,
)
from ireefleet_jobs.results.evidence import Evidence
from ireefleet_jobs.results.explanation import ExplainSettings, Explanations
from ireefleet_jobs.results.report import (
    AttemptLog,
    JobState,
    JobSummary,
    Progress,
    Report,
    Span,
)
from ireefleet_jobs.spec.requests import Resubmission, Submission

router = APIRouter()


@router.post("/jobs", status_code=201)
def submit(
    submission: Submission,
    service: Caller,
    idempotency_key: Key = None,
) -> JobSummary:
    """Queue a job. A repeat with the same `Idempotency-Key` gives the first job again.

    Another job with that key is refused with 409.
    """
    return service.summary(service.submit(submission, idempotency_key))


@router.post("/explanations", status_code=201)
def explain(wanted: ExplainSettings, service: Caller, idempotency_key: Key = None) -> JobSummary:
    """Queue a job that finds the operations at fault in a result, or in a job's failures."""
    return service.summary(service.explain(wanted, idempotency_key))


@router.get("/explanations/{job}")
def read_explanations(job: str, service: Caller) -> Explanations:
    """What such a job has found so far."""
    return service.explanations(job)


@router.get(
    "/explanations/{job}/{result}", response_class=StreamingResponse, responses={200: BYTES}
)
def download_explanation(job: str, result: str, service: Caller) -> StreamingResponse:
    """A zip with the small program, its script and the text of an issue."""
    return attachment(service.explanation_folder(job, result))


@router.get("/jobs")
def list_jobs(wanted: Annotated[JobFilter, Query()], service: Caller) -> list[JobSummary]:
    """Jobs, newest first. For the next page, pass the last one's id as `before`."""
    return service.jobs(wanted)


@router.get("/jobs/{job}")
def read_report(job: str, service: Caller) -> Report:
    """The job's report, with its results so far."""
    return service.report(job)


@router.get("/jobs/{job}/state")
async def read_state(
    job: str, service: Caller, wait: Annotated[float, Query(ge=0, le=30)] = 0
) -> JobState:
    """The job's state: once it has finished, or after `wait` seconds."""
    views, deadline = service.store.views, time.monotonic() + wait
    job_id = await run_in_threadpool(service.find, job)
    while True:  # Here and not in a thread, of which many waiting clients would take every one.
        state, pause = await run_in_threadpool(views.poll, job_id)
        if state.is_finished or time.monotonic() >= deadline:
            return state
        await anyio.sleep(pause)


@router.get("/jobs/{job}/progress")
def read_progress(job: str, service: Caller) -> Progress:
    """Task counts by step, what is running, and why the job waits if it does."""
    return service.progress(job)


@router.get("/jobs/{job}/timeline")
def read_timeline(job: str, service: Caller) -> list[Span]:
    """When and where each of the job's attempts ran."""
    return service.timeline(job)


@router.get("/jobs/{job}/evidence")
def read_evidence(job: str, service: Caller) -> list[Evidence]:
    """What shows each of the job's failures, as its page and `--html` do."""
    return service.evidence(job)


@router.get("/jobs/{job}/record")
def read_job_record(job: str, service: Caller) -> JobRecord:
    """Your own job with its finished tasks, from which a client of this build makes a bundle."""
    return service.job_record(job)


@router.get(
    "/results/{result}/reproducer", response_class=StreamingResponse, responses={200: BYTES}
)
def download_reproducer(result: str, service: Caller) -> StreamingResponse:
    """A zip whose script repeats the result with stock IREE tools."""
    return attachment(service.reproducer(result))


@router.post("/jobs/{job}/cancel", status_code=204)
def cancel(job: str, service: Caller) -> None:
    """Stop one of your jobs; an admin may stop any."""
    service.cancel(job)


@router.post("/jobs/{job}/retry", status_code=204)
def retry(job: str, service: Caller) -> None:
    """Queue one of your finished jobs again, to run what was not as expected."""
    service.retry(job)


@router.post("/jobs/{job}/resubmit", status_code=201)
def resubmit(
    job: str, wanted: Resubmission, service: Caller, idempotency_key: Key = None
) -> JobSummary:
    """Queue a stored job again as a new one, with another toolchain or other targets if asked."""
    return service.summary(service.resubmit(job, wanted, idempotency_key))


@router.post("/jobs/{job}/pin", status_code=204)
def pin(job: str, service: Caller) -> None:
    """Keep one of your jobs whole, whatever `gc` and retention remove."""
    service.pin(job, is_pinned=True)


@router.delete("/jobs/{job}/pin", status_code=204)
def unpin(job: str, service: Caller) -> None:
    """Let one of your jobs be removed in its time."""
    service.pin(job, is_pinned=False)


@router.put("/holds/{holder}", status_code=204)
def hold_jobs(holder: Holder, hold: JobHold, service: Caller) -> None:
    """Keep `gc` from a job, and from those that you submit from now on. Renew it each minute."""
    service.hold_jobs(holder, hold)


@router.delete("/holds/{holder}", status_code=204)
def release_jobs(holder: Holder, service: Caller) -> None:
    """End one of your holds."""
    service.release_jobs(holder)


@router.get("/lookup/job")
def look_up_job(reference: str, service: Caller) -> JobSummary:
    """The job with this id or start of one, or the latest with this name, the caller's first."""
    return service.summary(reference)


@router.get("/lookup/attempts")
def look_up_attempts(reference: str, service: Caller) -> list[AttemptLog]:
    """The attempts behind a result or a job, with their commands and output."""
    return service.logs(reference)
