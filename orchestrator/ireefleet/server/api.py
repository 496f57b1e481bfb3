"""The routes of `/api/v1`. Each only calls `FleetService`, which checks the caller's role."""

import time
from collections.abc import Iterator
from typing import Annotated

import anyio
from fastapi import APIRouter, Depends, Header, Path, Query, Request, Security
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPBearer
from pydantic import Base64Bytes
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from ireefleet.server.downloads import attachment
from ireefleet.server.problems import Problem
from ireefleet.service.service import FleetService
from ireefleet_jobs.base.errors import RequestError
from ireefleet_jobs.base.value import DIGEST_PATTERN, CheckedDigest, Value
from ireefleet_jobs.devices.health import DeviceAction, DeviceStatus
from ireefleet_jobs.devices.inventory import Node
from ireefleet_jobs.iree.toolchains import RegisteredToolchain, Toolchain
from ireefleet_jobs.protocol.records import JobRecord
from ireefleet_jobs.results.administration import Collected, JobFilter, Retention, User
from ireefleet_jobs.results.explanation import ExplainSettings, Explanations
from ireefleet_jobs.results.report import (
    ArtifactRecord,
    AttemptLog,
    JobState,
    JobSummary,
    Progress,
    Report,
    Span,
)
from ireefleet_jobs.spec.job_spec import JobComparison, Submission
from ireefleet_jobs.timing.history import Series

router = APIRouter(
    prefix="/api/v1",
    dependencies=[Security(HTTPBearer(auto_error=False))],  # `AuthMiddleware` does the check.
    responses={"4XX": {"model": Problem}, 503: {"model": Problem}},
)
for _body in (Submission, JobComparison, Retention, Toolchain, User):
    _body.model_rebuild()  # FastAPI hushes a false warning only while it declares a route.
_BYTES = {
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
}


async def _service(request: Request) -> FleetService:
    state = request.app.state
    return FleetService(state.store, state.settings, request.user, is_embedded=False)


Caller = Annotated[FleetService, Depends(_service)]
Key = Annotated[str | None, Header(pattern=r"^[!-~]{1,200}$")]
DigestInPath = Annotated[str, Path(pattern=DIGEST_PATTERN)]


class NewToken(Value):
    token: str


@router.post("/artifacts/missing")
def find_missing(digests: list[CheckedDigest], service: Caller) -> list[str]:
    """Which of these artifacts the server lacks. Upload those, then submit."""
    return sorted(service.missing(digests))


@router.post("/artifacts", status_code=204)
def upload_many(files: dict[CheckedDigest, Base64Bytes], service: Caller) -> None:
    """Store small files at once: their contents in Base64, by digest."""
    service.receive({digest: [data] for digest, data in files.items()})


@router.put("/artifacts/{digest}", status_code=204, openapi_extra={"requestBody": _BYTES})
def upload(digest: DigestInPath, request: Request, service: Caller) -> None:
    """Store the body, which must have this digest."""
    body = request.stream()

    async def next_chunk() -> bytes | None:
        return await anext(body, None)

    def chunks() -> Iterator[bytes]:
        try:
            while (chunk := anyio.from_thread.run(next_chunk)) is not None:
                yield chunk
        except ClientDisconnect:
            raise RequestError("The upload was cut short. Send it again.") from None

    service.receive({digest: chunks()})


@router.get("/artifacts/{digest}", response_class=StreamingResponse, responses={200: _BYTES})
def download(digest: DigestInPath, service: Caller) -> StreamingResponse:
    """An artifact's bytes. If a large one proves damaged, the answer breaks off before its end."""
    return attachment(service.chunks(digest))


@router.get("/artifacts/{digest}/record")
def read_record(digest: str, service: Caller) -> ArtifactRecord:
    """A compiled module's source, command, toolchain and signatures."""
    return service.module(digest)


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


@router.post("/rematches", status_code=201)
def compare_jobs(wanted: JobComparison, service: Caller, idempotency_key: Key = None) -> JobSummary:
    """Queue a job that times two others against each other, in turns on one device."""
    return service.summary(service.compare_jobs(wanted, idempotency_key))


@router.post("/explanations", status_code=201)
def explain(wanted: ExplainSettings, service: Caller, idempotency_key: Key = None) -> JobSummary:
    """Queue a job that finds the operations at fault in a result, or in a job's failures."""
    return service.summary(service.explain(wanted, idempotency_key))


@router.get("/explanations/{job}")
def read_explanations(job: str, service: Caller) -> Explanations:
    """What such a job has found so far."""
    return service.explanations(job)


@router.get(
    "/explanations/{job}/{result}", response_class=StreamingResponse, responses={200: _BYTES}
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


@router.get("/jobs/{job}/record")
def read_job_record(job: str, service: Caller) -> JobRecord:
    """Your own job with its finished tasks, from which a client of this build makes a bundle."""
    return service.job_record(job)


@router.get(
    "/results/{result}/reproducer", response_class=StreamingResponse, responses={200: _BYTES}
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


@router.get("/lookup/job")
def look_up_job(reference: str, service: Caller) -> JobSummary:
    """The job with this id or start of one, or the latest with this name, the caller's first."""
    return service.summary(reference)


@router.get("/lookup/attempts")
def look_up_attempts(reference: str, service: Caller) -> list[AttemptLog]:
    """The attempts behind a result or a job, with their commands and output."""
    return service.logs(reference)


@router.get("/nodes")
def list_nodes(service: Caller) -> list[Node]:
    """The nodes that are up, with their devices."""
    return service.nodes()


@router.get("/devices")
def list_devices(service: Caller) -> list[DeviceStatus]:
    """Every device that the fleet has seen, with its health and history."""
    return service.devices()


@router.post("/devices/{action}")
def tend_devices(action: DeviceAction, references: list[str], service: Caller) -> list[str]:
    """Drain, restore or check devices, named by id or by node. Gives their ids. Admins only."""
    return service.tend_devices(action, references)


@router.get("/history")
def read_history(name: str, service: Caller, target: str | None = None) -> list[Series]:
    """The times of a program, or of PROGRAM/CASE, on each device, with their shifts."""
    return service.history(name, target)


@router.get("/releases")
def list_releases(service: Caller) -> list[str]:
    """The releases of IREE that the server's package index has, oldest first."""
    return service.releases()


@router.get("/toolchains")
def list_toolchains(service: Caller) -> list[RegisteredToolchain]:
    """Those that users have registered."""
    return service.toolchains()


@router.post("/toolchains", status_code=204)
def add_toolchain(toolchain: Toolchain, service: Caller) -> None:
    """Register uploaded files under a name, or replace a name of yours. A build needs an admin."""
    service.add_toolchain(toolchain)


@router.delete("/toolchains", status_code=204)
def remove_toolchain(name: str, service: Caller) -> None:
    """One of yours; an admin may remove any."""
    service.remove_toolchain(name)


@router.post("/gc")
def collect_garbage(retention: Retention, service: Caller) -> Collected:
    """Remove artifacts that no open job uses. Admins only."""
    return service.collect_garbage(retention)


@router.get("/tokens")
def list_tokens(service: Caller) -> list[User]:
    """Who has a token. Admins only."""
    return service.users()


@router.post("/tokens", status_code=201)
def create_token(user: User, service: Caller) -> NewToken:
    """Make a token, which is shown this once. Admins only."""
    return NewToken(token=service.create_token(user))


@router.delete("/tokens", status_code=204)
def revoke_token(name: str, service: Caller) -> None:
    """Admins only."""
    service.revoke_token(name)
