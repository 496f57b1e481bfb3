"""What a `Fleet` and its jobs' handles talk to: a store on this machine, or a server."""

import secrets
import threading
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

    def keep_running(self, own_job: str | None = None) -> None:
        """See to it that a scheduler runs. An embedded one takes its own jobs with it."""

    def close(self) -> None: ...


class Connection:
    """An open transport, which is closed once nobody has a fleet or a handle of it."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.close = weakref.finalize(self, transport.close)

    @property
    def api(self) -> Operations:
        return self.transport.api

    def require_open(self) -> None:
        if not self.close.alive:
            raise RequestError("This fleet is closed. Make a new Fleet().")

    def read(self, digest: Digest) -> bytes:
        return b"".join(self.transport.chunks(digest))

    @contextmanager
    def holding(self, job_id: str | None) -> Iterator[None]:
        """Keep `gc` from this job, and from those that are submitted within the block."""
        holder = secrets.token_hex(8)
        hold = JobHold(job=job_id)
        ended = threading.Event()

        def renew() -> None:
            while not ended.wait(HOLD_LASTS / 5):
                with suppress(FleetError):  # The wait itself reports an outage.
                    self.api.hold_jobs(holder, hold)

        self.require_open()
        self.api.hold_jobs(holder, hold)
        threading.Thread(target=renew, daemon=True).start()
        try:
            yield
        finally:
            ended.set()
            with suppress(FleetError):  # It then runs out by itself.
                self.api.release_jobs(holder)


def chunks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            yield chunk
