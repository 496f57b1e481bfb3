"""Check the artifacts of cached work before a job relies on it.

That reads and hashes files, and may ask a bucket, so it is done in threads of its own and never
inside the scheduler's transaction.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ireefleet.store.artifacts import Artifacts
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.protocol.tasks import TaskSpec


@dataclass(frozen=True, eq=False)
class CacheAudit:
    job_id: str
    specs: dict[str, TaskSpec]
    digests: set[Digest]


@dataclass(frozen=True)
class CacheAudited:
    """Work whose artifacts were not whole is no longer cached."""

    audit: CacheAudit
    error: Exception | None = None


def carry_out(audit: CacheAudit, artifacts: Artifacts) -> CacheAudited:
    try:
        artifacts.missing(audit.digests)
    except Exception as error:
        return CacheAudited(audit, error)
    return CacheAudited(audit)


class CacheAuditor:
    def __init__(self, artifacts: Artifacts, emit: Callable[[CacheAudited], None]) -> None:
        self._artifacts, self._emit = artifacts, emit
        self._threads = ThreadPoolExecutor(4, "audit")

    def start(self, audit: CacheAudit) -> None:
        self._threads.submit(lambda: self._emit(carry_out(audit, self._artifacts)))
