"""Check the artifacts of cached work before a job relies on it.

That reads and hashes files, and may ask a bucket, so it is done in threads of its own and never
inside the scheduler's transaction.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ireefleet.store.artifacts import Artifacts
from ireefleet_jobs.tasks import TaskSpec
from ireefleet_jobs.value import Digest


@dataclass(frozen=True, eq=False)
class Audit:
    job_id: str
    specs: dict[str, TaskSpec]
    digests: set[Digest]


@dataclass(frozen=True)
class Audited:
    """Work whose artifacts were not whole is no longer cached."""

    audit: Audit
    error: Exception | None = None


def carry_out(audit: Audit, artifacts: Artifacts) -> Audited:
    try:
        artifacts.missing(audit.digests)
    except Exception as error:
        return Audited(audit, error)
    return Audited(audit)


class Auditor:
    def __init__(self, artifacts: Artifacts, emit: Callable[[Audited], None]) -> None:
        self._artifacts, self._emit = artifacts, emit
        self._threads = ThreadPoolExecutor(4, "audit")

    def start(self, audit: Audit) -> None:
        self._threads.submit(lambda: self._emit(carry_out(audit, self._artifacts)))
