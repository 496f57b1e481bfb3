"""Take a node that fails its work out of service, and bring it back once it passes a check."""

import logging
from dataclasses import dataclass, field
from itertools import count

from ireefleet.scheduler.capacity import Capacity
from ireefleet.scheduler.health import CHECK_LIMITS
from ireefleet.store.ledger import Ledger
from ireefleet_jobs.answers import Answer
from ireefleet_jobs.faults import Failure, Fault, Owner
from ireefleet_jobs.orders import Order
from ireefleet_jobs.tasks import CheckRequest

log = logging.getLogger(__name__)

_MOST_FAILING_TASKS = 3
"""Different ones, with nothing that worked in between. One task may be its own cause."""
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0


@dataclass
class _Record:
    failing_tasks: set[int] = field(default_factory=set)
    pause: float = _FIRST_PAUSE
    """It grows until a task works there, so a node that only passes checks is mostly out."""
    check_at: float | None = None


class NodeHealth:
    def __init__(self, term: int, capacity: Capacity) -> None:
        self._capacity = capacity
        self._order_ids = (f"{term}-node-check-{id(self)}-{number}" for number in count())
        self._records: dict[str, _Record] = {}
        self._running: dict[str, str] = {}

    def node_left(self, name: str) -> None:
        self._records.pop(name, None)
        self._running = {id: node for id, node in self._running.items() if node != name}

    def take_in(
        self, ledger: Ledger, name: str, task_id: int | None, failure: Failure | None, now: float
    ) -> bool:
        """Hear how an order ended there. True if that takes the node out of service."""
        if self._capacity.rooms[name].trouble:
            return False
        if not failure or failure.policy.owner is not Owner.NODE:
            if task_id is not None and (not failure or failure.is_programs):
                self._records.pop(name, None)
            return False
        record, evidence = self._records.setdefault(name, _Record()), failure.message
        if failure.code is not Fault.NODE_UNSOUND:
            if task_id is not None:
                record.failing_tasks.add(task_id)
            if len(record.failing_tasks) < _MOST_FAILING_TASKS:
                return False
            evidence = f"{len(record.failing_tasks)} tasks in a row failed on it. {evidence}"
        record.failing_tasks.clear()
        self._keep_out(ledger, name, evidence, now)
        return True

    def start_checks(self, now: float) -> list[tuple[str, Order]]:
        orders = []
        for name, record in self._records.items():
            if record.check_at is not None and now >= record.check_at:
                record.check_at = None
                order = Order(
                    id=next(self._order_ids),
                    request=CheckRequest(software={}, of_the_node=True),
                    limits=CHECK_LIMITS,
                    device_id=self._capacity.rooms[name].node.devices[0].id,
                    fresh=True,
                )
                self._running[order.id] = name
                orders.append((name, order))
        return orders

    def is_check(self, order_id: str) -> bool:
        return order_id in self._running

    def check_ended(self, ledger: Ledger, order_id: str, answer: Answer | None, now: float) -> None:
        """Wrong numbers are a device's fault, which its own check will find."""
        name = self._running.pop(order_id)
        if answer is None:
            self._keep_out(ledger, name, self._capacity.rooms[name].trouble, now)
        elif answer.failure and not answer.failure.is_programs:
            self._keep_out(ledger, name, answer.failure.message, now)
        else:
            log.info("node back in service", extra={"node": name})
            self._set_trouble(ledger, name, "")

    def _keep_out(self, ledger: Ledger, name: str, evidence: str, now: float) -> None:
        record = self._records[name]
        record.check_at, record.pause = now + record.pause, min(2 * record.pause, _LONGEST_PAUSE)
        if evidence != self._capacity.rooms[name].trouble:
            log.warning("node out of service", extra={"node": name, "evidence": evidence})
            self._set_trouble(ledger, name, evidence)

    def _set_trouble(self, ledger: Ledger, name: str, trouble: str) -> None:
        self._capacity.set_trouble(name, trouble)
        ledger.devices.record_trouble(name, trouble)
