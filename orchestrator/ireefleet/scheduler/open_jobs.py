"""The jobs that a scheduler holds in memory, and how the store differs from them."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from ireefleet.scheduler.audits import CacheAudit
from ireefleet.scheduler.lifecycle import TaskClaim
from ireefleet.store import Store
from ireefleet.store.scheduler_transaction import open_jobs, read_job
from ireefleet_jobs.base.errors import UnavailableError
from ireefleet_jobs.planning.plan import Plan
from ireefleet_jobs.planning.window import LARGEST_WINDOW, SMALLEST_WINDOW
from ireefleet_jobs.results.report import Report
from ireefleet_workers.base.software import own_build

_FLOWS_IN_ALL_WINDOWS = 8192
_LONGEST_READING = 0.5
"""Seconds in one pass. After a restart, work starts before the last job has been read."""


@dataclass
class OpenJob:
    claim: TaskClaim
    round: int
    plan: Plan
    waiting: str | None = None
    unplanned: int | None = None
    """These two as the store has them."""
    has_started: bool = False
    deadline: float | None = None
    audits: dict[CacheAudit, str] = field(default_factory=dict)
    """Those that are out, or else why each has to be repeated."""
    children: dict[str, str] = field(default_factory=dict)
    """The jobs that its workflow waits for: the key of each, by its id."""


@dataclass
class JobChanges:
    ended: list[str] = field(default_factory=list)
    """They were cancelled, or have been retried and so start anew."""
    opened: dict[str, OpenJob] = field(default_factory=dict)
    unreadable: dict[str, Exception] = field(default_factory=dict)
    finished_children: list[tuple[str, Report]] = field(default_factory=list)
    """Each with its workflow's id."""
    has_more: bool = False

    def __bool__(self) -> bool:
        return bool(self.ended or self.opened or self.unreadable or self.finished_children)


def window_of_each(job_count: int) -> int:
    share = _FLOWS_IN_ALL_WINDOWS // max(1, job_count)
    return min(LARGEST_WINDOW, max(SMALLEST_WINDOW, share))


def read_changes(store: Store, held: Mapping[str, OpenJob], *, for_server: bool) -> JobChanges:
    """Before the pass's transaction, since a large job takes seconds to read."""
    rounds, changes = open_jobs(store, for_server=for_server), JobChanges()
    for job_id, job in held.items():
        if rounds.get(job_id) != job.round:
            changes.ended.append(job_id)
            continue
        for child in job.children:
            if child not in rounds and (report := store.views.report(child)).state.is_finished:
                changes.finished_children.append((job_id, report))
    deadline = time.monotonic() + _LONGEST_READING
    for job_id, round in rounds.items():
        if job_id in held and held[job_id].round == round:
            continue
        if time.monotonic() > deadline:
            changes.has_more = True
            break
        try:
            definition, submitter, findings = read_job(store, job_id)
            plan = Plan(job_id, definition, own_build(), findings, window_of_each(len(rounds)))
        except UnavailableError:
            raise
        except Exception as error:
            changes.unreadable[job_id] = error
        else:
            claim = TaskClaim(job_id, submitter, definition.priority)
            changes.opened[job_id] = OpenJob(claim, round, plan)
    return changes
