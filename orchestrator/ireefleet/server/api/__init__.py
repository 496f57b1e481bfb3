"""The routes of `/api/v1`. Each only calls `FleetService`, which checks the caller's role."""

from fastapi import APIRouter, Security
from fastapi.security import HTTPBearer

from ireefleet.server.api import administration, artifacts, changes, jobs
from ireefleet.server.problems import Problem

router = APIRouter(
    prefix="/api/v1",
    dependencies=[Security(HTTPBearer(auto_error=False))],  # `AuthMiddleware` does the check.
    responses={"4XX": {"model": Problem}, 503: {"model": Problem}},
)
for _module in (artifacts, jobs, changes, administration):
    router.include_router(_module.router)
