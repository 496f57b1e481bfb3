"""Jobs and their results: submitting, ending, and reading back."""

import hashlib
import json
import secrets
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from ireefleet.store.database import Database
from ireefleet.store.schema import job_tasks, jobs, results, tasks
from ireefleet_jobs.errors import NotFoundError
from ireefleet_jobs.job import Job
from ireefleet_jobs.outcomes import Outcome, Step
from ireefleet_jobs.planning.flow import Verdict
from ireefleet_jobs.planning.verdicts import closing_verdicts
from ireefleet_jobs.report import JobState, JobSummary, Progress, Report, Result, StepCount

IS_OPEN = jobs.c.state.in_([JobState.QUEUED.value, JobState.RUNNING.value])


class Jobs:
    def __init__(self, database: Database) -> None:
        self._database = database

    def submit(self, job: Job, submitter: str) -> str:
        row = {
            "id": secrets.token_hex(6),
            "name": job.name,
            "state": JobState.QUEUED.value,
            "submitter": submitter,
            "submitted_at": time.time(),
            "definition": job.model_dump_json(),
        }
        with self._database.writing() as connection:
            connection.execute(sa.insert(jobs), row)
        return str(row["id"])

    def cancel(self, job_id: str) -> None:
        """Takes effect at once, with no scheduler. A running one sees it and stops the work."""
        with self._database.writing() as connection:
            self.end_early(connection, job_id, Outcome.CANCELLED, "The job was cancelled.")

    def end_early(self, connection: sa.Connection, job_id: str, outcome: Outcome, why: str) -> None:
        """Give the outcome to every case of an open job that has no result yet."""
        state = JobState.CANCELLED if outcome is Outcome.CANCELLED else JobState.FAILED
        ending = sa.update(jobs).filter_by(id=job_id).where(IS_OPEN).returning(jobs.c.definition)
        definition = connection.scalar(ending.values(state=state.value, finished_at=time.time()))
        if definition is None:
            return
        positions = connection.scalars(sa.select(results.c.position).filter_by(job_id=job_id))
        decided = {position.rpartition("|")[0] for position in positions}
        verdicts = closing_verdicts(Job.model_validate_json(definition), outcome, why)
        self.add_results(
            connection,
            job_id,
            (v for v in verdicts if v.position.rpartition("|")[0] not in decided),
        )

    def add_results(
        self, connection: sa.Connection, job_id: str, verdicts: Iterable[Verdict]
    ) -> None:
        """The first verdict for a position stands, so resuming a job doubles nothing."""
        rows = []
        for verdict in verdicts:
            id = hashlib.sha256(f"{job_id} {verdict.position}".encode()).hexdigest()[:16]
            rows.append(
                {
                    "id": id,
                    "job_id": job_id,
                    "position": verdict.position,
                    "outcome": verdict.result.outcome,
                    "as_expected": verdict.result.as_expected,
                    "task_ids": json.dumps(verdict.task_ids),
                    "body": verdict.result.replace(id=id).model_dump_json(),
                }
            )
        if rows:
            connection.execute(self._database.insert_new(results), rows)

    def find(self, reference: str) -> str:
        """The id of the job with this id or start of one, else the latest with this name."""
        latest = sa.select(jobs.c.id).order_by(jobs.c.submitted_at.desc())
        found: list[str] = []
        with self._database.reading() as connection:
            if reference.isprintable():
                exact = (jobs.c.id == reference) | (jobs.c.name == reference)
                by_start = jobs.c.id.startswith(reference, autoescape=True)
                found += connection.scalars(latest.where(exact).limit(1)).all() or (
                    connection.scalars(latest.where(by_start).limit(2))
                )
        if len(found) != 1 or not reference:
            problem = "matches several jobs" if found else "is not a job"
            raise NotFoundError(f"{reference!r} {problem}. `ireefleet jobs` lists their ids.")
        return found[0]

    def state(self, job_id: str) -> JobState:
        with self._database.reading() as connection:
            return JobState(
                connection.execute(sa.select(jobs.c.state).filter_by(id=job_id)).scalar_one()
            )

    def latest(self, limit: int) -> list[JobSummary]:
        def count(*conditions: Any) -> Any:
            query = sa.select(sa.func.count()).where(results.c.job_id == jobs.c.id, *conditions)
            return query.scalar_subquery()

        query = sa.select(
            *jobs.c["id", "name", "state", "submitted_at", "finished_at"],
            count().label("results"),
            count(~results.c.as_expected).label("unexpected"),
        )
        with self._database.reading() as connection:
            rows = connection.execute(query.order_by(jobs.c.submitted_at.desc()).limit(limit))
            return [
                JobSummary.model_validate(
                    row._asdict()
                    | {
                        "submitted_at": _time(row.submitted_at),
                        "finished_at": _time(row.finished_at),
                    }
                )
                for row in rows
            ]

    def report(self, job_id: str) -> Report:
        with self._database.reading() as connection:
            # The state comes first: once it says finished, every result is there to be read.
            job = connection.execute(sa.select(*jobs.c["name", "state"]).filter_by(id=job_id)).one()
            bodies = sa.select(results.c.body).filter_by(job_id=job_id).order_by(results.c.position)
            found = [Result.model_validate_json(body) for body in connection.scalars(bodies)]
            counts = _count_tasks(connection, job_id)
        steps = {
            step.value: StepCount(
                ran=counts.get((step, "done", False), 0), cached=counts.get((step, "done", True), 0)
            )
            for step in Step
            if any(key[0] == step for key in counts)
        }
        return Report(job=job_id, name=job.name, state=job.state, steps=steps, results=found)

    def progress(self, job_id: str) -> Progress:
        state = self.state(job_id)
        running = sa.select(tasks.c.step + " " + tasks.c.label).join_from(job_tasks, tasks)
        running = running.where(job_tasks.c.job_id == job_id, tasks.c.state == "running")
        with self._database.reading() as connection:
            counts = _count_tasks(connection, job_id)
            labels = list(connection.scalars(running.order_by(tasks.c.id).limit(8)))
        by_step = {
            step.value: (sum(n for key, n in counts.items() if key[:2] == (step, "done")), total)
            for step in Step
            if (total := sum(n for key, n in counts.items() if key[0] == step))
        }
        return Progress(state=state, tasks=by_step, running=labels)


def _count_tasks(connection: sa.Connection, job_id: str) -> dict[tuple[str, str, bool], int]:
    groups = (tasks.c.step, tasks.c.state, job_tasks.c.cached)
    query = sa.select(*groups, sa.func.count()).join_from(job_tasks, tasks).group_by(*groups)
    rows = connection.execute(query.where(job_tasks.c.job_id == job_id))
    return {(step, state, cached): count for step, state, cached, count in rows}


def _time(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
