"""Keep `gc` from jobs while a command waits for them and fetches their files."""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ireefleet.client.transports import Transport
from ireefleet_jobs.base.errors import FleetError
from ireefleet_jobs.results.administration import HOLD_LASTS, JobHold


@contextmanager
def holding(transport: Transport, job_id: str | None) -> Iterator[None]:
    """Hold this job, and those that are submitted within the block, until the block ends."""
    holder = secrets.token_hex(8)
    hold = JobHold(job=job_id)
    ended = threading.Event()

    def renew() -> None:
        while not ended.wait(HOLD_LASTS / 5):
            with suppress(FleetError):  # The wait itself reports an outage.
                transport.hold_jobs(holder, hold)

    transport.hold_jobs(holder, hold)
    threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        with suppress(FleetError):  # It then runs out by itself.
            transport.release_jobs(holder)
