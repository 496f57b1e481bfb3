"""The scheduler's side of the store. Every transaction here proves the scheduler's term."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import sqlalchemy as sa
from pydantic import TypeAdapter

from ireefleet.store import Store
from ireefleet.store.attempts import AttemptBook
from ireefleet.store.database import in_batches
from ireefleet.store.devices import DeviceBook
from ireefleet.store.jobs import IS_OPEN, read_definition
from ireefleet.store.results import add_results
from ireefleet.store.schema import (
    attempts,
    job_findings,
    job_tasks,
    jobs,
    results,
    task_artifacts,
    tasks,
)
from ireefleet_jobs.answers import Answer
from ireefleet_jobs.devices import Site
from ireefleet_jobs.job import Job
from ireefleet_jobs.outcomes import Outcome, Step
from ireefleet_jobs.planning.flow import Verdict
from ireefleet_jobs.report import JobState
from ireefleet_jobs.tasks import REQUEST_TYPES, Done, TaskSpec
from ireefleet_jobs.text import printable

INTERRUPTED = "interrupted"
"""The outcome of an attempt whose scheduler left. It counts against nothing."""

_OPEN_JOBS = (
    sa.select(*jobs.c["id", "round", "via_server"]).where(IS_OPEN).order_by(jobs.c.submitted_at)
)
_LOCK_OPEN_JOBS = (
    sa.select(*jobs.c["id", "round", "state"])
    .where(jobs.c.id.in_(sa.bindparam("ids", expanding=True)), IS_OPEN)
    .with_for_update(key_share=True)
)
_HAS_UNEXPECTED = sa.exists().where(results.c.job_id == jobs.c.id, ~results.c.as_expected)
_FINAL_STATE = sa.case((_HAS_UNEXPECTED, JobState.FAILED.value), else_=JobState.SUCCEEDED.value)
_SITES = TypeAdapter(list[Site])
_OPEN_TASK = tasks.c.state.in_(["waiting", "running"])


@dataclass(frozen=True)
class KnownTask:
    id: int
    done: Done[Answer] | None
    is_linked: bool
    """Whether the asking job had it already."""


def open_jobs(store: Store, *, for_server: bool) -> dict[str, int]:
    """Each one's round, by id. Jobs that came through a server are left to a server."""
    with store.database.reading() as connection:
        rows = connection.execute(_OPEN_JOBS)
        return {id: round for id, round, via_server in rows if for_server or not via_server}


def read_job(store: Store, job_id: str) -> tuple[Job, str, dict[str, list[Site]]]:
    """Its definition, its submitter, and the findings of its earlier plans."""
    with store.database.reading() as connection:
        job = read_definition(connection, job_id)
        submitter = connection.execute(
            sa.select(jobs.c.submitter).filter_by(id=job_id)
        ).scalar_one()
        found = connection.execute(sa.select(job_findings).filter_by(job_id=job_id))
        findings = {each.key: _SITES.validate_json(each.sites) for each in found}
    return job, submitter, findings


@contextmanager
def ledger(store: Store, term: int) -> Iterator["Ledger"]:
    """One transaction. Raises `SupersededError` if the term is over."""
    with store.database.writing() as connection:
        store.leases.prove(connection, term)
        start = time.monotonic()
        yield (book := Ledger(store, connection, term))
        book.attempts.flush()
        book.flush_results()
        if time.monotonic() - start > 1:
            store.leases.prove(connection, term)


class Ledger:
    def __init__(self, store: Store, connection: sa.Connection, term: int) -> None:
        self._store, self._connection, self._term = store, connection, term
        self._execute = connection.execute
        self.devices = DeviceBook(store.database, connection, term)
        self.attempts = AttemptBook(store.artifacts, connection, term)
        self._verdicts: dict[tuple[str, int], list[Verdict]] = {}
        self._complete: set[str] = set()

    def take_over(self) -> None:
        """Close what earlier terms left running, and drop the tasks that no job waits for."""
        running = sa.select(tasks.c.id).filter_by(state="running")
        self._execute(
            sa.update(attempts)
            .where(attempts.c.task_id.in_(running), attempts.c.outcome.is_(None))
            .values(outcome=INTERRUPTED, finished_at=time.time())
        )
        self._execute(sa.update(tasks).filter_by(state="running").values(state="waiting"))
        wanted = sa.select(job_tasks.c.task_id).join(jobs).where(IS_OPEN)
        orphans = sa.update(tasks).where(_OPEN_TASK, tasks.c.id.not_in(wanted))
        self._execute(orphans.values(state="cancelled", shared_key=None))

    def add_findings(self, job_id: str, findings: dict[str, list[Site]]) -> None:
        for key, sites in findings.items():
            row = {"job_id": job_id, "key": key, "sites": _SITES.dump_json(sites).decode()}
            self._execute(self._store.database.insert_new(job_findings), row)

    def note_waiting(self, job_id: str, why: str) -> None:
        self._execute(sa.update(jobs).filter_by(id=job_id).values(waiting=why))

    def mark_started(self, job_id: str) -> None:
        queued = sa.update(jobs).filter_by(id=job_id, state=JobState.QUEUED.value)
        self._execute(queued.values(state=JobState.RUNNING.value))

    def add_results(
        self, job_id: str, round: int, verdicts: Sequence[Verdict], *, is_last: bool
    ) -> None:
        """They are written with those of all other jobs, as the transaction ends."""
        self._verdicts.setdefault((job_id, round), []).extend(verdicts)
        if is_last:
            self._complete.add(job_id)

    def flush_results(self) -> None:
        """Drops those of a round that is over, as it is the moment that someone cancels it."""
        verdicts, self._verdicts = self._verdicts, {}
        for batch in in_batches(verdicts):
            locked = self._execute(_LOCK_OPEN_JOBS, {"ids": [id for id, _ in batch]})
            current = [row for row in locked if (row.id, row.round) in verdicts]
            pairs = ((row.id, each) for row in current for each in verdicts[row.id, row.round])
            add_results(self._store.database, self._connection, pairs)
            for row in current:
                if row.id in self._complete:
                    job = sa.update(jobs).filter_by(id=row.id)
                    self._execute(job.values(state=_FINAL_STATE, finished_at=time.time()))
                elif row.state == JobState.QUEUED:
                    self.mark_started(row.id)

    def fail_job(self, job_id: str, why: str) -> None:
        self.flush_results()
        self._store.jobs.end_early(self._connection, job_id, Outcome.ERROR, why)

    def find_tasks(self, job_id: str, keys: Sequence[str]) -> dict[str, KnownTask]:
        """The tasks with these keys that the job had before, or else that it may share."""
        self.attempts.flush()
        found = {}
        columns = tasks.c["id", "step", "answer", "node", "device_id"]
        for batch in in_batches(keys):
            self._forget_damaged_work(batch)
            shared = sa.select(tasks.c.shared_key, *columns).where(tasks.c.shared_key.in_(batch))
            own = sa.select(job_tasks.c.key, *columns).join_from(job_tasks, tasks)
            own = own.where(job_tasks.c.job_id == job_id, job_tasks.c.key.in_(batch))
            for is_linked, query in ((False, shared), (True, own)):
                for key, id, step, answer, node, device_id in self._execute(query):
                    answer_type = REQUEST_TYPES[Step(step)].answer_type
                    done = answer and Done(
                        id, answer_type.model_validate_json(answer), node, device_id
                    )
                    found[key] = KnownTask(id, done, is_linked)
        return found

    def _forget_damaged_work(self, keys: Sequence[str]) -> None:
        made = sa.select(task_artifacts.c.digest).join(tasks).where(tasks.c.shared_key.in_(keys))
        if digests := self._connection.scalars(made.distinct()).all():
            absent, damaged = self._store.artifacts.find_unsound(self._connection, digests)
            self._store.artifacts.forget(self._connection, [*absent, *damaged])

    def add_tasks(self, specs: dict[str, TaskSpec]) -> dict[str, int]:
        """Their ids, which only the holder of the lease hands out."""
        last = self._connection.scalar(sa.select(sa.func.max(tasks.c.id))) or 0
        ids = {key: id for id, key in enumerate(specs, start=last + 1)}
        rows = [
            {
                "id": ids[key],
                "shared_key": key,
                "step": spec.request.step.value,
                "label": printable(spec.label),
                "has_failed": False,
                "created_at": time.time(),
                "state": "waiting",
                "request": spec.request.model_dump_json(),
            }
            for key, spec in specs.items()
        ]
        if rows:
            self._execute(sa.insert(tasks), rows)
        return ids

    def link(self, job_id: str, task_ids: dict[str, int], *, cached: bool) -> None:
        rows = [
            {"job_id": job_id, "key": k, "task_id": t, "cached": cached}
            for k, t in task_ids.items()
        ]
        if rows:
            self._execute(sa.insert(job_tasks), rows)

    def unlink_makers(self, job_id: str, digest: str) -> bool:
        """Make a job forget the tasks that gave it an artifact. False if none did."""
        self.attempts.flush()
        makers = sa.select(task_artifacts.c.task_id).filter_by(digest=digest)
        links = sa.delete(job_tasks).filter_by(job_id=job_id).where(job_tasks.c.task_id.in_(makers))
        return bool(self._execute(links).rowcount)

    def past_outcomes(self, task_ids: Iterable[int]) -> dict[int, list[str]]:
        """Of each one's attempts, in order."""
        outcomes = defaultdict[int, list[str]](list)
        query = sa.select(*attempts.c["task_id", "outcome"]).order_by(attempts.c.number)
        for batch in in_batches(task_ids):
            for id, outcome in self._execute(query.where(attempts.c.task_id.in_(batch))):
                outcomes[id].append(outcome)
        return outcomes
