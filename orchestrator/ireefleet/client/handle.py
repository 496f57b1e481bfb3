"""The Python interface to one job."""

import math
import os
import time
from collections.abc import Callable
from pathlib import Path

from ireefleet.base.saving import replacing_archive
from ireefleet.client.connection import Connection
from ireefleet.reports.files import job_files, zipped
from ireefleet_jobs.base.errors import SchedulerError, UnavailableError, WaitTimeoutError
from ireefleet_jobs.results.evidence import Evidence
from ireefleet_jobs.results.report import JobState, Progress, Report, Span

_LONGEST_OUTAGE = 600.0
_TICK = 0.25


class JobHandle:
    """One job of a fleet, to wait for, to read and to stop."""

    def __init__(self, connection: Connection, id: str) -> None:
        self._connection = connection
        self._api = connection.api
        self.id = id

    def __repr__(self) -> str:
        return f"<JobHandle {self.id}>"

    @property
    def state(self) -> JobState:
        return self._api.await_end(self.id, 0)

    def progress(self) -> Progress:
        """How many tasks are done, and why the job waits if it does."""
        return self._api.progress(self.id)

    def report(self) -> Report:
        """The results so far."""
        report = self._api.report(self.id)
        for output in (output for result in report.results for output in result.outputs):
            output.read_through(self._connection.read)
        return report

    def wait(
        self,
        timeout: float | None = None,
        on_progress: Callable[[Progress], None] | None = None,
        *,
        progress_every: float = 0.25,
    ) -> Report:
        """The report, once the job has finished. Rides out an outage of up to ten minutes."""
        last_heard = time.monotonic()
        deadline = last_heard + (math.inf if timeout is None else timeout)
        next_progress = last_heard + progress_every - _TICK
        state = JobState.QUEUED
        patience = 0.0
        while True:
            try:
                state = self._api.await_end(self.id, patience)
                if state.is_finished:
                    return self.report()
                self._connection.require_open()
                self._connection.ensure_scheduler()
                last_heard = time.monotonic()
                patience = min(1.0, progress_every, max(0.0, deadline - last_heard))
                if on_progress and last_heard >= next_progress:
                    on_progress(self.progress())
                    # Counting a huge job's tasks takes time, which must stay a small share.
                    counting = time.monotonic() - last_heard
                    next_progress = last_heard + max(progress_every, 20 * counting)
            except UnavailableError as error:
                has_lasted = time.monotonic() - last_heard > _LONGEST_OUTAGE
                if has_lasted or isinstance(error, SchedulerError):
                    raise
                if on_progress and time.monotonic() >= next_progress:
                    next_progress = time.monotonic() + progress_every
                    on_progress(Progress(state=state, tasks={}, running=[], waiting=str(error)))
                time.sleep(2 * _TICK)
            if time.monotonic() >= deadline:
                raise WaitTimeoutError(f"Job {self.id} is still {state}. Wait again, or cancel it.")

    def download(self, path: str | os.PathLike[str]) -> None:
        """Write the report and all of its artifacts as one zip."""
        with replacing_archive(Path(path)) as file:
            file.writelines(zipped(job_files(self.report(), self._connection.transport.chunks)))

    def timeline(self) -> list[Span]:
        """The job's attempts, with when and where each ran."""
        return self._api.timeline(self.id)

    def evidence(self) -> list[Evidence]:
        """Give each failure's source line, wrong values, attempts and explanation."""
        return self._api.evidence(self.id)

    def pin(self) -> None:
        """Keep the job whole, whatever `gc` and retention remove."""
        self._api.pin(self.id)

    def unpin(self) -> None:
        """Let the job be removed in its time."""
        self._api.unpin(self.id)

    def cancel(self) -> None:
        """Stop the job. Its results so far stay, and the rest are `cancelled`."""
        self._api.cancel(self.id)

    def retry(self) -> "JobHandle":
        """Queue a finished job again, to run what was not as expected. The other results stand."""
        self._api.retry(self.id)
        return self
