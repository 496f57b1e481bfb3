"""What changed: diffs, baselines and histories."""

from typing import Annotated

from fastapi import APIRouter, Query

from ireefleet.server.api.common import Caller, Key
from ireefleet_jobs.changes.diffing import THRESHOLD
from ireefleet_jobs.changes.history import CaseHistory, Series
from ireefleet_jobs.results.administration import BaselineFilter, CaseFilter
from ireefleet_jobs.results.changes import Diff, GateRecord
from ireefleet_jobs.results.report import FoundBaseline, JobSummary
from ireefleet_jobs.spec.requests import JobComparison

router = APIRouter()


@router.post("/rematches", status_code=201)
def compare_jobs(wanted: JobComparison, service: Caller, idempotency_key: Key = None) -> JobSummary:
    """Queue a job that times two others against each other, in turns on one device."""
    return service.summary(service.compare_jobs(wanted, idempotency_key))


@router.get("/jobs/{job}/baseline")
def find_baseline(
    job: str, wanted: Annotated[BaselineFilter, Query()], service: Caller
) -> FoundBaseline | None:
    """The earlier job with these labels that this one is to be held against, if there is one."""
    return service.baseline(job, wanted)


@router.put("/jobs/{job}/gate", status_code=204)
def record_gate(job: str, record: GateRecord, service: Caller) -> None:
    """Keep the verdict of a gate on one of your jobs, for that job's page."""
    service.record_gate(job, record)


@router.get("/diff")
def diff(
    before: str,
    after: str,
    service: Caller,
    threshold: Annotated[float, Query(gt=0, le=10)] = THRESHOLD,
    retimed: str | None = None,
) -> Diff:
    """What changed between two jobs. `retimed` is a rematch of them, whose times then count."""
    return service.diff(before, after, threshold, retimed)


@router.get("/case-history")
def read_case_history(wanted: Annotated[CaseFilter, Query()], service: Caller) -> list[CaseHistory]:
    """The verdicts on a program, or on PROGRAM/CASE, in each job, and since when it fails."""
    return service.case_history(wanted)


@router.get("/history")
def read_history(wanted: Annotated[CaseFilter, Query()], service: Caller) -> list[Series]:
    """The times of a program, or of PROGRAM/CASE, on each device, with their shifts."""
    return service.history(wanted)
