"""The queue, and submitting to it."""

import posixpath
import secrets
from collections import Counter
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response, UploadFile

from ireefleet.server.api import Caller
from ireefleet.server.browsers import PROVEN, filled_in, go_to, show, words_in
from ireefleet.service.service import FleetService
from ireefleet.store.artifacts import CHUNK
from ireefleet_jobs.base.errors import RequestError
from ireefleet_jobs.base.value import digest_of, digest_of_file
from ireefleet_jobs.devices.inventory import Health
from ireefleet_jobs.results.filters import JobFilter
from ireefleet_jobs.results.report import JobState
from ireefleet_jobs.spec.frontends import FRONTENDS
from ireefleet_jobs.spec.job_spec import JobSpec
from ireefleet_jobs.spec.requests import Submission

router = APIRouter()
_SUFFIXES = tuple(s for each in FRONTENDS.values() for s in each.suffixes if s != ".py")
_MOST_OPEN, _MOST_COUNTED, _FINISHED_PER_PAGE = 100, 10, 25


@router.get("/")
def queue(
    request: Request,
    service: Caller,
    name: str = "",
    submitter: str = "",
    state: str = "",
    label: str = "",
    since: str = "",
    older_than: str = "",
    before: str = "",
) -> Response:
    query = filled_in(name=name, submitter=submitter, state=state, before=before)
    query |= filled_in(label=label, since=since, older_than=older_than)
    wanted = JobFilter.of(query | {"label": words_in(label), "limit": _FINISHED_PER_PAGE})
    open_jobs = [
        job
        for each in (JobState.RUNNING, JobState.QUEUED)
        if wanted.state in (None, each)
        for job in reversed(service.jobs(wanted.replace(state=each, before=None, limit=_MOST_OPEN)))
    ]
    ended = [each for each in JobState if each.is_finished and wanted.state in (None, each)]
    finished = [job for each in ended for job in service.jobs(wanted.replace(state=each))]
    latest = sorted(finished, key=lambda job: job.submitted_at, reverse=True)[: wanted.limit]
    return show(
        request,
        "queue",
        is_live=True,
        query=query,
        states=list(JobState),
        open_jobs=open_jobs,
        progress={job.id: service.progress(job.id) for job in open_jobs[:_MOST_COUNTED]},
        finished=latest,
        is_cut_short=len(open_jobs) >= _MOST_OPEN,
        older=latest[-1].id if len(latest) == wanted.limit else None,
        targets=_targets(service),
        suffixes=_SUFFIXES,
        form_id=secrets.token_hex(8),
    )


@router.post("/submit", dependencies=PROVEN)
def submit(
    service: Caller,
    files: list[UploadFile],
    target: Annotated[list[str] | None, Form()] = None,
    job_name: Annotated[str, Form()] = "",
    benchmark: Annotated[bool, Form()] = False,
    form_id: Annotated[str, Form()] = "",
) -> Response:
    """The same form with the same content makes one job, however often it is sent."""
    named = {
        "/dropped/" + posixpath.basename((each.filename or "").replace("\\", "/")): each.file
        for each in files
    }
    if not (models := [path for path in named if path.lower().endswith(_SUFFIXES)]):
        raise RequestError(
            f"None of the files is a model. Choose one that ends in {', '.join(_SUFFIXES)}."
        )
    offered = _targets(service)
    if gone := [each for each in target or () if each not in offered]:
        raise RequestError(f"The fleet no longer has {gone[0]}. Go back, and tick another target.")
    if not target and offered:
        raise RequestError("No target is ticked. Go back, and tick one.")
    digests = {}
    for path, file in named.items():
        digests[path] = digest_of_file(file)
        file.seek(0)
        service.receive({digests[path]: iter(partial(file.read, CHUNK), b"")})
    others = [path for path in named if path not in models]
    spec = {
        "name": job_name.strip() or None,
        "target": [{"device": each} for each in target or ()],
        "program": [{"source": path, "files": others, "benchmark": benchmark} for path in models],
    }
    submission = Submission(spec=JobSpec.of(spec), files=digests)
    key = digest_of((form_id + submission.model_dump_json()).encode()) if form_id else None
    return go_to(f"/jobs/{service.submit(submission, key).id}")


def _targets(service: FleetService) -> dict[str, str]:
    """The kinds of device that can take work, each with how many there are."""
    broken = {d.id for d in service.devices() if d.health in (Health.QUARANTINED, Health.OFFLINE)}
    devices = (device for node in service.nodes() for device in node.devices)
    kinds = Counter(d.kind for d in devices if not d.is_emulated and d.id not in broken)
    return {kind: f"×{count}" for kind, count in kinds.items()}
