"""A program's times across jobs."""

from fastapi import APIRouter, Request, Response

from ireefleet.server.api.common import Caller
from ireefleet.server.browsers import show
from ireefleet.server.pages.common import Page, paged
from ireefleet_jobs.base.errors import NotFoundError
from ireefleet_jobs.results.administration import CaseFilter

router = APIRouter()
_SERIES_PER_PAGE = 10


@router.get("/history")
def history(request: Request, service: Caller, name: str = "", page: Page = 1) -> Response:
    programs = service.store.history.programs(are_timed=True)
    name, found, problem = name.strip() or next(iter(programs), ""), [], ""
    try:
        found = service.history(CaseFilter.of({"name": name})) if name else []
    except NotFoundError as error:
        problem = str(error)
    return show(
        request,
        "history",
        404 if problem else 200,
        programs=programs,
        name=name,
        problem=problem,
        found=paged(found, page, _SERIES_PER_PAGE),
        total=len(found),
        page=page,
        size=_SERIES_PER_PAGE,
    )
