"""What the routes share."""

from typing import Annotated

from fastapi import Depends, Header, Path, Request

from ireefleet.service.service import FleetService
from ireefleet_jobs.base.value import DIGEST_PATTERN
from ireefleet_jobs.iree.toolchains import Toolchain
from ireefleet_jobs.results.administration import (
    JobHold,
    StatedRetention,
    User,
)
from ireefleet_jobs.results.webhooks import WebhookSpec
from ireefleet_jobs.spec.requests import JobComparison, Resubmission, Submission

for _body in (
    Submission,
    JobComparison,
    JobHold,
    Resubmission,
    StatedRetention,
    Toolchain,
    User,
    WebhookSpec,
):
    _body.model_rebuild()  # FastAPI hushes a false warning only while it declares a route.
BYTES = {
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
}


async def _service(request: Request) -> FleetService:
    state = request.app.state
    return FleetService(state.store, state.settings, request.user, is_embedded=False)


Caller = Annotated[FleetService, Depends(_service)]
Key = Annotated[str | None, Header(pattern=r"^[!-~]{1,200}$")]
Holder = Annotated[str, Path(pattern=r"^[0-9A-Za-z_-]{1,64}$")]
DigestInPath = Annotated[str, Path(pattern=DIGEST_PATTERN)]
