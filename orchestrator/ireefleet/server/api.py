"""The routes of `/api/v1`, which are made from the declarations of the operations."""

import inspect
import time
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Annotated, Any
from urllib.parse import quote

import anyio
from fastapi import APIRouter, Body, Depends, Header, Path, Query, Request, Security
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPBearer
from starlette.requests import ClientDisconnect

from ireefleet.server.problems import Problem
from ireefleet.service.operations import OPERATIONS, ApiOperation, Download
from ireefleet.service.service import FleetService
from ireefleet_jobs.base.errors import RequestError
from ireefleet_jobs.base.value import CheckedDigest
from ireefleet_jobs.results.report import JobState

_BYTES = {
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
}
_PLACES: dict[str, Callable[[], Any]] = {
    "path": Path,
    "query": Query,
    "body": Body,
    "header": lambda: Header(alias="Idempotency-Key"),
}

router = APIRouter(
    prefix="/api/v1",
    dependencies=[Security(HTTPBearer(auto_error=False))],  # `AuthMiddleware` does the check.
    responses={"4XX": {"model": Problem}, 503: {"model": Problem}},
)


async def _service(request: Request) -> FleetService:
    state = request.app.state
    return FleetService(state.store, state.settings, request.user, is_embedded=False)


Caller = Annotated[FleetService, Depends(_service)]


def attachment(chunks: Iterator[bytes], name: str = "") -> StreamingResponse:
    """Answer with bytes that a browser must save and never render.

    The first chunk is read here, so that what fails at once is a proper error.
    """
    named = f"; filename*=UTF-8''{quote(name, safe='', errors='replace')}" if name else ""
    headers = {
        "Content-Disposition": f"attachment{named}",
        "X-Content-Type-Options": "nosniff",
        "Content-Security-Policy": "default-src 'none'; sandbox",
    }
    return StreamingResponse(
        chain([next(chunks)], chunks), 200, headers, "application/octet-stream"
    )


@router.put("/artifacts/{digest}", status_code=204, openapi_extra={"requestBody": _BYTES})
def upload(digest: CheckedDigest, request: Request, service: Caller) -> None:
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


async def _await_end(service: FleetService, job: str, wait: float) -> JobState:
    """Wait outside the threads, of which many waiting clients would take every one."""
    deadline = time.monotonic() + wait
    job_id = await run_in_threadpool(service.find, job)
    while True:
        state, pause = await run_in_threadpool(service.store.views.poll, job_id)
        if state.is_finished or time.monotonic() >= deadline:
            return state
        await anyio.sleep(pause)


def _add_route(name: str, declared: ApiOperation) -> None:
    answer = declared.signature.return_annotation
    is_download = answer is Download

    def serve(service: FleetService, **arguments: Any) -> Any:
        given = getattr(service, name)(**arguments)
        return attachment(given) if is_download else given

    endpoint = _await_end if name == "await_end" else serve
    parameters = [
        inspect.Parameter("service", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=Caller)
    ]
    for each in declared.signature.parameters.values():
        placed = Annotated[each.annotation, _PLACES[declared.place_of(each.name)]()]  # type: ignore[name-defined]
        parameters.append(each.replace(annotation=placed))
    endpoint.__dict__["__signature__"] = inspect.Signature(parameters)  # FastAPI goes by that.
    router.add_api_route(
        declared.path,
        endpoint,
        methods=[declared.method],
        name=name,
        description=f"{inspect.getdoc(declared.declaration)}\n\nRole: `{declared.role}`.",
        status_code=204 if answer is None else 201 if declared.creates else 200,
        response_model=None if is_download else answer,
        responses={200: _BYTES} if is_download else None,
    )


for _name, _declared in OPERATIONS.items():
    _add_route(_name, _declared)
