"""The Python interface to one job."""

import math
import os
import time
import uuid
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

from ireefleet.reports.files import everything
from ireefleet_jobs.errors import RequestError, SchedulerError, UnavailableError, WaitTimeoutError
from ireefleet_jobs.report import JobState, Progress, Report

if TYPE_CHECKING:
    from ireefleet.fleet import Fleet

_LONGEST_OUTAGE = 600.0
_TICK = 0.25


class JobHandle:
    def __init__(self, fleet: "Fleet", id: str) -> None:
        self._fleet, self._backend = fleet, fleet._backend
        self.id = id

    def __repr__(self) -> str:
        return f"<JobHandle {self.id}>"

    @property
    def state(self) -> JobState:
        return self._backend.await_end(self.id, 0)

    def progress(self) -> Progress:
        return self._backend.progress(self.id)

    def report(self) -> Report:
        """The results so far."""
        report = self._backend.report(self.id)
        for output in (output for result in report.results for output in result.outputs):
            output.read_through(self._fleet.read)
        return report

    def wait(
        self, timeout: float | None = None, on_progress: Callable[[Progress], None] | None = None
    ) -> Report:
        """The report, once the job has finished. Rides out an outage of up to ten minutes."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        last_heard = next_progress = time.monotonic()
        state, patience = JobState.QUEUED, 0.0
        while True:
            try:
                if (state := self._backend.await_end(self.id, patience)).is_finished:
                    return self.report()
                self._fleet._require_open()
                self._backend.keep_running()
                last_heard, patience = time.monotonic(), _TICK
                if on_progress and last_heard >= next_progress:
                    on_progress(self.progress())
                    # Counting a huge job's tasks takes time, which must stay a small share.
                    next_progress = last_heard + 20 * (time.monotonic() - last_heard)
            except UnavailableError as error:
                if (
                    isinstance(error, SchedulerError)
                    or time.monotonic() - last_heard > _LONGEST_OUTAGE
                ):
                    raise
                if on_progress:
                    on_progress(Progress(state=state, tasks={}, running=[], waiting=str(error)))
                time.sleep(2 * _TICK)
            if time.monotonic() >= deadline:
                raise WaitTimeoutError(f"Job {self.id} is still {state}. Wait again, or cancel it.")

    def download(self, path: str | os.PathLike[str]) -> None:
        """Write the report and all of its artifacts as one zip."""
        report = self.report()
        with (
            replacing(Path(path)) as file,
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        ):
            archive.writestr("report.json", report.model_dump_json(indent=2))
            for name, digest in everything(report).items():
                with archive.open(name, "w", force_zip64=True) as member:
                    member.writelines(self._backend.chunks(digest))

    def cancel(self) -> None:
        """Stop the job. Its results so far stay, and the rest are `cancelled`."""
        self._backend.cancel(self.id)

    def retry(self) -> "JobHandle":
        """Queue a finished job again, to run what was not as expected. The other results stand."""
        self._backend.retry(self.id)
        return self


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the path's place only if the block completes."""
    partial = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        raise RequestError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
    finally:
        with suppress(OSError):
            partial.unlink()
