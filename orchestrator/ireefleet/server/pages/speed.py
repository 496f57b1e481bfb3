"""A program's times across jobs."""

from fastapi import APIRouter, Request, Response

from ireefleet.server.api.common import Caller
from ireefleet.server.browsers import show

router = APIRouter()
_MOST_SERIES = 50


@router.get("/history")
def history(request: Request, service: Caller, name: str = "") -> Response:
    programs = service.store.history.programs()
    name = name or next(iter(programs), "")
    found = sorted(service.history(name, None) if name else [], key=lambda each: -len(each.points))
    return show(request, "history", programs=programs, name=name, found=found[:_MOST_SERIES])
