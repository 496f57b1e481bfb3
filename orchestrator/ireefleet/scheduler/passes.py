"""One pass of the scheduler, and the audits of cached artifacts that it hands to other threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from ireefleet.executors.executor import Demand
from ireefleet.store.artifacts import Artifacts
from ireefleet.store.scheduler_transaction import SchedulerTransaction
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.protocol.tasks import Order, TaskSpec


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
        artifacts.missing(audit.digests)  # This drops the damaged ones from the cache.
    except Exception as error:
        return CacheAudited(audit, error)
    return CacheAudited(audit)


class CacheAuditor:
    """Checks cached artifacts in its own threads, since no transaction may wait for a bucket."""

    def __init__(self, artifacts: Artifacts, emit: Callable[[CacheAudited], None]) -> None:
        self._artifacts, self._emit = artifacts, emit
        self._threads = ThreadPoolExecutor(4, "audit")

    def start(self, audit: CacheAudit) -> None:
        self._threads.submit(lambda: self._emit(carry_out(audit, self._artifacts)))


@dataclass
class PassActions:
    """What the executor is to do, now that the store has it in writing."""

    orders: list[tuple[str, Order]] = field(default_factory=list)
    aborts: list[str] = field(default_factory=list)
    audits: list[CacheAudit] = field(default_factory=list)
    demand: Demand | None = None


@dataclass(frozen=True)
class SchedulerPass:
    transaction: SchedulerTransaction
    now: float
    actions: PassActions
