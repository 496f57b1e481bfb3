"""A program's times across jobs, and two jobs side by side."""

from fastapi import APIRouter, Request, Response

from ireefleet.reports.html.matrix import side_by_side
from ireefleet.server.api import Caller
from ireefleet.server.browsers import go_to, show
from ireefleet.server.pages.common import PAGE_SIZE, PROVEN, Page, paged
from ireefleet_jobs.results.administration import JobFilter
from ireefleet_jobs.spec.job_spec import Benchmark, JobComparison
from ireefleet_jobs.timing.speeds import compare_recorded

router = APIRouter()
_MOST_SERIES, _MOST_CHOICES = 50, 50


@router.get("/history")
def history(request: Request, service: Caller, name: str = "") -> Response:
    programs = service.store.history.programs()
    name = name or next(iter(programs), "")
    found = sorted(service.history(name, None) if name else [], key=lambda each: -len(each.points))
    return show(request, "history", programs=programs, name=name, found=found[:_MOST_SERIES])


@router.get("/compare")
def compare(
    request: Request, service: Caller, before: str = "", after: str = "", page: Page = 1
) -> Response:
    choices = service.jobs(JobFilter(limit=_MOST_CHOICES))
    if not before or not after:
        return show(request, "compare", choices=choices)
    old, new = service.summary(before), service.summary(after)
    earlier = service.report(old.id)
    later = compare_recorded(service.report(new.id), earlier, Benchmark().threshold)
    pairs = side_by_side(earlier.results, later.results)
    return show(
        request,
        "compare",
        choices=list({job.id: job for job in (*choices, new, old)}.values()),
        before=old,
        after=new,
        pairs=paged(pairs, page),
        has_times=any(result.comparison for result in later.results),
        total=len(pairs),
        page=page,
        size=PAGE_SIZE,
        query={"before": old.id, "after": new.id},
    )


@router.post("/compare", dependencies=PROVEN)
def compare_jobs(service: Caller, before: str, after: str) -> Response:
    return go_to(f"/jobs/{service.compare_jobs(JobComparison(before=before, after=after), None)}")
