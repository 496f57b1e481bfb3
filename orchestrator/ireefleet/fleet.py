"""The Python interface: a fleet, and a handle on each job."""

import getpass
import os
import tempfile
import time
import uuid
import weakref
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Self

from ireefleet.packing import Packer
from ireefleet.reports.files import everything
from ireefleet.scheduler.supervisor import Supervisor
from ireefleet.settings import Settings
from ireefleet.sources import Adjust, Source, prepare
from ireefleet.store import Store
from ireefleet.store.artifacts import CHUNK
from ireefleet.store.database import pinned_url
from ireefleet_jobs.devices import Node
from ireefleet_jobs.errors import FleetError, RequestError, UnavailableError
from ireefleet_jobs.report import ArtifactRecord, AttemptLog, JobState, JobSummary, Progress, Report
from ireefleet_jobs.resolve import Resolver
from ireefleet_workers.software import installed_toolchain

_POLL = 0.03


class WaitTimeoutError(FleetError, TimeoutError):
    """The job had not finished in time. It goes on."""


class Fleet:
    """A fleet on this machine. Leaving its block cancels the unfinished jobs that it submitted."""

    def __init__(
        self, *, home: str | os.PathLike[str] | None = None, db: str | None = None
    ) -> None:
        settings = Settings.resolve(home, db)
        settings = replace(settings, db=pinned_url(settings))
        self._store = Store.open(settings)
        self._supervisor = Supervisor(settings, self._store.leases.release)
        self._submitted: list[str] = []
        self._close = weakref.finalize(self, _close, self._store, self._supervisor, self._submitted)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._close()

    def submit(self, *sources: Source, adjust: Adjust | None = None) -> "JobHandle":
        """Queue job files, models or `JobSpec`s as one job. `adjust` may change each one's spec."""
        self._require_open()
        artifacts = self._store.artifacts
        with tempfile.TemporaryDirectory(prefix="ireefleet-") as scratch:
            packer = Packer(Path(scratch))
            submission = prepare(sources, packer, adjust)
            job = Resolver(submission, packer.open, installed_toolchain().version, 0).job()
            for digest in artifacts.missing(packer.paths):
                staged = artifacts.stage(_chunks(packer.paths[digest]))
                if staged.digest != digest:
                    raise RequestError(
                        f"{packer.paths[digest]} changed while it was read. Try again."
                    )
                artifacts.commit([staged])
        self._submitted.append(job_id := self._store.jobs.submit(job, _user_name()))
        self._supervisor.ensure_running()
        return JobHandle(self, job_id)

    def job(self, reference: str) -> "JobHandle":
        """A job by its id or the start of it, or the latest one with this name."""
        return JobHandle(self, self._store.jobs.find(reference))

    def jobs(self, limit: int = 20) -> list[JobSummary]:
        """The latest jobs, newest first."""
        return self._store.jobs.latest(limit)

    def logs(self, reference: str) -> list[AttemptLog]:
        """Every attempt behind a result, or all those of a job."""
        records = self._store.records
        of_result = records.attempts_of_result(reference) if reference.isalnum() else None
        return records.attempts_of_job(self.job(reference).id) if of_result is None else of_result

    def nodes(self) -> list[Node]:
        """The nodes with their devices, probed now."""
        from ireefleet_workers.probe import probe_this_machine

        return [probe_this_machine()]

    def artifact(self, digest: str) -> ArtifactRecord:
        """A compiled module's source, command, toolchain and signatures."""
        return self._store.records.module(digest)

    def read(self, digest: str) -> bytes:
        """An artifact's bytes, checked against its digest."""
        return self._store.artifacts.read(digest)

    def download(self, digest: str, path: str | os.PathLike[str]) -> None:
        """Write an artifact to a file, which appears only once it is whole."""
        with _replacing(Path(path)) as file:
            file.writelines(self._store.artifacts.chunks(digest))

    def _require_open(self) -> None:
        if not self._close.alive:
            raise RequestError("This fleet is closed. Make a new Fleet().")


class JobHandle:
    def __init__(self, fleet: Fleet, id: str) -> None:
        self._fleet, self._jobs = fleet, fleet._store.jobs
        self.id = id

    def __repr__(self) -> str:
        return f"<JobHandle {self.id}>"

    @property
    def state(self) -> JobState:
        return self._jobs.state(self.id)

    def progress(self) -> Progress:
        return self._jobs.progress(self.id)

    def report(self) -> Report:
        """The results so far."""
        report = self._jobs.report(self.id)
        for output in (output for result in report.results for output in result.outputs):
            output.read_through(self._fleet._store.artifacts.read)
        return report

    def wait(
        self, timeout: float | None = None, on_progress: Callable[[Progress], None] | None = None
    ) -> Report:
        """The report, once the job has finished."""
        start = next_progress = time.monotonic()
        while not self.state.is_finished:
            self._fleet._require_open()
            self._fleet._supervisor.ensure_running()
            now = time.monotonic()
            if timeout is not None and now - start >= timeout:
                raise WaitTimeoutError(
                    f"Job {self.id} is still {self.state}. Wait again, or cancel it."
                )
            if on_progress and now >= next_progress:
                on_progress(self.progress())
                # Counting a huge job's tasks takes time, which must stay a small share.
                next_progress = now + max(0.2, 20 * (time.monotonic() - now))
            time.sleep(_POLL)
        return self.report()

    def download(self, path: str | os.PathLike[str]) -> None:
        """Write the report and all of its artifacts as one zip."""
        report = self.report()
        with (
            _replacing(Path(path)) as file,
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        ):
            archive.writestr("report.json", report.model_dump_json(indent=2))
            for name, digest in everything(report).items():
                with archive.open(name, "w", force_zip64=True) as member:
                    member.writelines(self._fleet._store.artifacts.chunks(digest))

    def cancel(self) -> None:
        """Stop the job. Its results so far stay, and the rest are `cancelled`."""
        self._jobs.cancel(self.id)


def _close(store: Store, supervisor: Supervisor, submitted: list[str]) -> None:
    try:
        with suppress(UnavailableError):
            for job_id in submitted:
                store.jobs.cancel(job_id)
    finally:
        supervisor.stop()
        store.close()


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    partial = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            yield chunk


def _user_name() -> str:
    with suppress(OSError, KeyError):  # Containers run under ids that have no name.
        return getpass.getuser()
    return str(os.getuid())
