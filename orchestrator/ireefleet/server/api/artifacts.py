"""Files, by their digests."""

from collections.abc import Iterator

import anyio
from fastapi import APIRouter, Request
from fastapi.responses import StreamingResponse
from pydantic import Base64Bytes
from starlette.requests import ClientDisconnect

from ireefleet.server.api.common import BYTES, Caller, DigestInPath
from ireefleet.server.downloads import attachment
from ireefleet_jobs.base.errors import RequestError
from ireefleet_jobs.base.value import CheckedDigest
from ireefleet_jobs.results.report import (
    ArtifactRecord,
)

router = APIRouter()


@router.post("/artifacts/missing")
def find_missing(digests: list[CheckedDigest], service: Caller) -> list[str]:
    """Which of these artifacts the server lacks. Upload those, then submit."""
    return sorted(service.missing(digests))


@router.post("/artifacts", status_code=204)
def upload_many(files: dict[CheckedDigest, Base64Bytes], service: Caller) -> None:
    """Store small files at once: their contents in Base64, by digest."""
    service.receive({digest: [data] for digest, data in files.items()})


@router.put("/artifacts/{digest}", status_code=204, openapi_extra={"requestBody": BYTES})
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


@router.get("/artifacts/{digest}", response_class=StreamingResponse, responses={200: BYTES})
def download(digest: DigestInPath, service: Caller) -> StreamingResponse:
    """An artifact's bytes. If a large one proves damaged, the answer breaks off before its end."""
    return attachment(service.chunks(digest))


@router.get("/artifacts/{digest}/record")
def read_record(digest: str, service: Caller) -> ArtifactRecord:
    """A compiled module's source, command, toolchain and signatures."""
    return service.module(digest)
