"""Changing jobs: submitting, adding results, ending early, and reopening."""

import secrets
import time
from collections.abc import Iterable

import sqlalchemy as sa

from ireefleet.store.database import Database, in_batches
from ireefleet.store.results import add_results
from ireefleet.store.schema import (
    artifacts,
    job_artifacts,
    job_definitions,
    job_tasks,
    jobs,
    replaced_results,
    results,
    tasks,
)
from ireefleet_jobs.errors import MissingFilesError, RequestError
from ireefleet_jobs.job import Job
from ireefleet_jobs.outcomes import Outcome
from ireefleet_jobs.planning.verdicts import closing_verdicts
from ireefleet_jobs.report import JobState
from ireefleet_jobs.value import Digest

IS_OPEN = jobs.c.state.in_([JobState.QUEUED.value, JobState.RUNNING.value])


def read_definition(connection: sa.Connection, job_id: str) -> Job:
    query = sa.select(job_definitions.c.body).filter_by(job_id=job_id)
    return Job.model_validate_json(connection.execute(query).scalar_one())


class Jobs:
    def __init__(self, database: Database) -> None:
        self._database = database

    def submit(
        self,
        job: Job,
        files: Iterable[Digest],
        submitter: str,
        key: str | None = None,
        *,
        via_server: bool = False,
    ) -> str:
        """The job's id. A submitter's second job with one key is the first again."""
        job_id = secrets.token_hex(6)
        row = {
            "id": job_id,
            "name": job.name,
            "state": JobState.QUEUED.value,
            "priority": job.priority,
            "submitter": submitter,
            "submission_key": key or job_id,
            "via_server": via_server,
            "round": 0,
            "waiting": "",
            "submitted_at": time.time(),
        }
        definition = {"job_id": job_id, "body": job.model_dump_json()}
        with self._database.writing() as connection:
            if not connection.scalar(self._database.insert_new(jobs).returning(jobs.c.id), row):
                earlier = sa.select(jobs.c.id).filter_by(submitter=submitter, submission_key=key)
                return str(connection.execute(earlier).scalar_one())
            connection.execute(sa.insert(job_definitions), definition)
            for batch in in_batches(list(set(files))):
                connection.execute(
                    sa.insert(job_artifacts), [{"job_id": job_id, "digest": d} for d in batch]
                )
            self._require_files(connection, job_id, "Upload them, and submit it again.")
        return job_id

    def definition(self, job_id: str) -> tuple[Job, list[Digest]]:
        """With the files that came with it."""
        with self._database.reading() as connection:
            job = read_definition(connection, job_id)
            files = connection.scalars(sa.select(job_artifacts.c.digest).filter_by(job_id=job_id))
            return job, list(files)

    def cancel(self, job_id: str) -> None:
        """Takes effect at once, with no scheduler. A running one sees it and stops the work."""
        with self._database.writing() as connection:
            self.end_early(connection, job_id, Outcome.CANCELLED, "The job was cancelled.")

    def retry(self, job_id: str) -> None:
        """Reopen a job without its unexpected results and the failed tasks behind them.

        Planning it again then finds all that succeeded, and runs only the rest.
        """
        job = (
            sa.update(jobs)
            .filter_by(id=job_id)
            .where(~IS_OPEN, jobs.c.state != JobState.SUCCEEDED.value)
        )
        reopening = job.values(
            state=JobState.QUEUED.value, finished_at=None, round=jobs.c.round + 1
        )
        unexpected, definition = results.c.job_id == job_id, self.definition(job_id)[0]
        # How rivals compare depends on them all, so all are decided anew.
        if not any(
            definition.has_rivals(program, target) for _, program, target in definition.pairs()
        ):
            unexpected &= ~results.c.as_expected
        with self._database.writing() as connection:
            if (round := connection.scalar(reopening.returning(jobs.c.round))) is None:
                raise RequestError(
                    f"Job {job_id} is unfinished or has succeeded. There is nothing to retry."
                )
            self._require_files(connection, job_id, "`gc` removed them. Submit the job anew.")
            history = sa.select(
                results.c.id, sa.literal(round), results.c.job_id, results.c.body
            ).where(unexpected)
            connection.execute(
                sa.insert(replaced_results).from_select(["id", "round", "job_id", "body"], history)
            )
            connection.execute(sa.delete(results).where(unexpected))
            # Under another key the plan no longer finds them, and the job's log still does.
            has_failed = sa.exists().where(tasks.c.id == job_tasks.c.task_id, tasks.c.has_failed)
            links = sa.update(job_tasks).filter_by(job_id=job_id).where(has_failed)
            connection.execute(links.values(key=job_tasks.c.key + f"/{round}"))

    def end_early(self, connection: sa.Connection, job_id: str, outcome: Outcome, why: str) -> None:
        """Give the outcome to every case of an open job that has no result yet."""
        state = JobState.CANCELLED if outcome is Outcome.CANCELLED else JobState.FAILED
        ending = sa.update(jobs).filter_by(id=job_id).where(IS_OPEN)
        if not connection.execute(
            ending.values(state=state.value, finished_at=time.time())
        ).rowcount:
            return
        positions = connection.scalars(sa.select(results.c.position).filter_by(job_id=job_id))
        decided = {position.partition("|")[0] for position in positions}
        verdicts = closing_verdicts(read_definition(connection, job_id), outcome, why)
        undecided = (each for each in verdicts if each.position.partition("|")[0] not in decided)
        add_results(self._database, connection, ((job_id, each) for each in undecided))

    def _require_files(self, connection: sa.Connection, job_id: str, advice: str) -> None:
        self._database.lock_artifacts(connection)
        is_stored = sa.exists().where(artifacts.c.digest == job_artifacts.c.digest)
        query = sa.select(job_artifacts.c.digest).filter_by(job_id=job_id).where(~is_stored)
        if lacking := connection.scalar(query.limit(1)):
            raise MissingFilesError(
                f"The store lacks files of this job, such as {lacking}. {advice}"
            )
