"""The Python interface to one job."""

import math
import os
import time
from collections.abc import Callable
from pathlib import Path

from ireefleet.base.saving import replacing_archive
from ireefleet.client.connection import FleetConnection
from ireefleet.reports.files import job_files, zipped
from ireefleet_jobs.base.errors import SchedulerError, UnavailableError, WaitTimeoutError
from ireefleet_jobs.results.evidence import Evidence
from ireefleet_jobs.results.report import JobState, Progress, Report, Span

_LONGEST_OUTAGE = 600.0
_TICK = 0.25


class JobHandle:
    """One job of a fleet, to wait for, to read and to stop."""

    def __init__(self, fleet: FleetConnection, id: str) -> None:
        self._fleet, self._transport = fleet, fleet._transport
        self.id = id

    def __repr__(self) -> str:
        return f"<JobHandle {self.id}>"

    @property
    def state(self) -> JobState:
        return self._transport.await_end(self.id, 0)

    def progress(self) -> Progress:
        """How many tasks are done, and why the job waits if it does."""
        return self._transport.progress(self.id)

    def report(self) -> Report:
        """The results so far."""
        report = self._transport.report(self.id)
        for output in (output for result in report.results for output in result.outputs):
            output.read_through(self._fleet.read)
        return report

    def wait(
        self,
        timeout: float | None = None,
        on_progress: Callable[[Progress], None] | None = None,
        *,
        progress_every: float = 0.25,
    ) -> Report:
        """The report, once the job has finished. Rides out an outage of up to ten minutes."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        last_heard = time.monotonic()
        state, patience, next_progress = JobState.QUEUED, 0.0, last_heard + progress_every - _TICK
        while True:
            try:
                if (state := self._transport.await_end(self.id, patience)).is_finished:
                    return self.report()
                self._fleet._require_open()
                self._transport.keep_running()
                last_heard, patience = (
                    time.monotonic(),
                    min(1.0, progress_every, max(0.0, deadline - time.monotonic())),
                )
                if on_progress and last_heard >= next_progress:
                    on_progress(self.progress())
                    # Counting a huge job's tasks takes time, which must stay a small share.
                    next_progress = last_heard + max(
                        progress_every, 20 * (time.monotonic() - last_heard)
                    )
            except UnavailableError as error:
                if (
                    isinstance(error, SchedulerError)
                    or time.monotonic() - last_heard > _LONGEST_OUTAGE
                ):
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
            file.writelines(zipped(job_files(self.report(), self._transport.chunks)))

    def timeline(self) -> list[Span]:
        """The job's attempts, with when and where each ran."""
        return self._transport.timeline(self.id)

    def evidence(self) -> list[Evidence]:
        """For each failure: its source line, its wrong values, its attempts and its explanation."""
        return self._transport.evidence(self.id)

    def pin(self) -> None:
        """Keep the job whole, whatever `gc` and retention remove."""
        self._transport.pin(self.id, is_pinned=True)

    def unpin(self) -> None:
        """Let the job be removed in its time."""
        self._transport.pin(self.id, is_pinned=False)

    def cancel(self) -> None:
        """Stop the job. Its results so far stay, and the rest are `cancelled`."""
        self._transport.cancel(self.id)

    def retry(self) -> "JobHandle":
        """Queue a finished job again, to run what was not as expected. The other results stand."""
        self._transport.retry(self.id)
        return self
