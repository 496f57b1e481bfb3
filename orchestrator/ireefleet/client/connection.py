"""What a `Fleet` and its jobs' handles talk to: a store on this machine, or a server."""

import secrets
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from ireefleet.service.operations import Operations
from ireefleet_jobs.base.errors import FleetError, RequestError
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.results.administration import HOLD_LASTS, JobHold

CHUNK = 1 << 20


class Transport(Protocol):
    """The way to a fleet's operations, with the few things that differ between the two ways."""

    @property
    def api(self) -> Operations: ...

    @property
    def is_embedded(self) -> bool: ...

    def upload(self, files: Mapping[Digest, Path]) -> None: ...

    def chunks(self, digest: Digest) -> Iterator[bytes]:
        """Give an artifact's bytes, checked against its digest."""

    def ensure_scheduler(self, own_job: str | None = None) -> None:
        """See to it that a scheduler runs. An embedded one takes its own jobs with it."""

    def close(self) -> None: ...


class Connection:
    """An open transport, which is closed once nobody has a fleet or a handle of it."""

    def __init__(self, transport: Transport, *, may_fork: bool = False) -> None:
        """With `may_fork`, it starts no thread before its scheduler, which can then be forked."""
        self.transport = transport
        self.close = weakref.finalize(self, transport.close)
        self._may_fork = may_fork
        self._unstarted: list[threading.Thread] = []

    @property
    def api(self) -> Operations:
        return self.transport.api

    def require_open(self) -> None:
        if not self.close.alive:
            raise RequestError("This fleet is closed. Make a new Fleet().")

    def ensure_scheduler(self, own_job: str | None = None) -> None:
        self.transport.ensure_scheduler(own_job)
        self._may_fork = False
        self._start_threads()

    def read(self, digest: Digest) -> bytes:
        return b"".join(self.transport.chunks(digest))

    @contextmanager
    def holding(self, job_id: str | None) -> Iterator[None]:
        """Keep `gc` from this job, and from those that are submitted within the block."""
        holder = secrets.token_hex(8)
        hold = JobHold(job=job_id)
        ended = threading.Event()
        first_renewal = time.monotonic() + HOLD_LASTS / 5

        def renew() -> None:
            pause = first_renewal - time.monotonic()
            while not ended.wait(pause):
                pause = HOLD_LASTS / 5
                with suppress(FleetError):  # The wait itself reports an outage.
                    self.api.hold_jobs(holder, hold)

        self.require_open()
        self.api.hold_jobs(holder, hold)
        self._unstarted.append(threading.Thread(target=renew, daemon=True))
        self._start_threads()
        try:
            yield
        finally:
            ended.set()
            with suppress(FleetError):  # It then runs out by itself.
                self.api.release_jobs(holder)

    def _start_threads(self) -> None:
        while self._unstarted and not self._may_fork:
            self._unstarted.pop().start()


def chunks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            yield chunk
