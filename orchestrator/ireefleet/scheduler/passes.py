"""One pass of the scheduler, as its parts see it."""

from dataclasses import dataclass, field

from ireefleet.executors.demand import Demand
from ireefleet.scheduler.audits import CacheAudit
from ireefleet.store.scheduler_transaction import SchedulerTransaction
from ireefleet_jobs.protocol.orders import Order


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
