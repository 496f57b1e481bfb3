"""Take a node that fails its work out of service, and bring it back once it passes a check."""

import logging
from dataclasses import dataclass, field
from itertools import count

from ireefleet.scheduler.capacity import Capacity
from ireefleet.scheduler.device_health import CHECK_LIMITS
from ireefleet.scheduler.lifecycle import Task
from ireefleet.store.scheduler_transaction import SchedulerTransaction
from ireefleet_jobs.base.faults import Failure, Fault, Owner
from ireefleet_jobs.protocol.running import DeviceCheckRequest
from ireefleet_jobs.protocol.tasks import Answer, Order

log = logging.getLogger(__name__)

_MOST_FAILING_TASKS = 3
"""Different ones, with nothing that worked in between."""
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0


@dataclass
class _NodeRecord:
    failing_tasks: dict[int, str] = field(default_factory=dict)
    """The job of each."""
    cleared_tasks: set[int] = field(default_factory=set)
    """Those among them that then got through on another node."""
    latest_message: str = ""
    pause: float = _FIRST_PAUSE
    """It grows until a task works there, so a node that only passes checks is mostly out."""
    check_at: float | None = None

    @property
    def is_the_nodes_fault(self) -> bool:
        """Say whether to blame the node. One job's tasks alone must not take it from the others."""
        if len(set(self.failing_tasks.values())) > 1:
            return len(self.failing_tasks) >= _MOST_FAILING_TASKS
        return len(self.cleared_tasks) >= _MOST_FAILING_TASKS


class NodeHealth:
    def __init__(self, term: int, capacity: Capacity) -> None:
        self._capacity = capacity
        self._order_ids = (f"{term}-node-check-{id(self)}-{number}" for number in count())
        self._records: dict[str, _NodeRecord] = {}
        self._running: dict[str, str] = {}

    def node_left(self, name: str) -> None:
        self._records.pop(name, None)
        self._running = {id: node for id, node in self._running.items() if node != name}

    def take_in(
        self,
        transaction: SchedulerTransaction,
        name: str,
        task: Task | None,
        failure: Failure | None,
        now: float,
    ) -> list[str]:
        """Hear how a task, or with none a check, ended. Gives the nodes that leave service."""
        if self._capacity.usage_by_node[name].trouble:
            return []
        if failure and failure.code is Fault.NODE_UNSOUND:
            self._keep_out(transaction, name, failure.message, now)
            return [name]
        if task is None:
            return []
        if failure and failure.policy.owner is Owner.NODE:
            record = self._records.setdefault(name, _NodeRecord())
            record.failing_tasks[task.id] = next(iter(task.claims), "")
            record.latest_message = failure.message
        elif not failure or failure.blames_program:
            self._records.pop(name, None)
            for record in self._records.values():
                if task.id in record.failing_tasks:
                    record.cleared_tasks.add(task.id)
        at_fault = {name: each for name, each in self._records.items() if each.is_the_nodes_fault}
        for name, record in at_fault.items():
            count = f"{len(record.failing_tasks)} tasks in a row failed on it."
            self._keep_out(transaction, name, f"{count} {record.latest_message}", now)
        return list(at_fault)

    def start_checks(self, now: float) -> list[tuple[str, Order]]:
        orders = []
        for name, record in self._records.items():
            if record.check_at is not None and now >= record.check_at:
                record.check_at = None
                order = Order(
                    id=next(self._order_ids),
                    request=DeviceCheckRequest(software={}, of_the_node=True),
                    limits=CHECK_LIMITS,
                    device_id=self._capacity.usage_by_node[name].node.devices[0].id,
                    fresh=True,
                )
                self._running[order.id] = name
                orders.append((name, order))
        return orders

    def is_check(self, order_id: str) -> bool:
        return order_id in self._running

    def check_ended(
        self, transaction: SchedulerTransaction, order_id: str, answer: Answer | None, now: float
    ) -> None:
        """Wrong numbers are a device's fault, which its own check will find."""
        name = self._running.pop(order_id)
        if answer is None:
            self._keep_out(transaction, name, self._capacity.usage_by_node[name].trouble, now)
        elif answer.failure and not answer.failure.blames_program:
            self._keep_out(transaction, name, answer.failure.message, now)
        else:
            log.info("node back in service", extra={"node": name})
            self._set_trouble(transaction, name, "")

    def _keep_out(
        self, transaction: SchedulerTransaction, name: str, evidence: str, now: float
    ) -> None:
        record = self._records.setdefault(name, _NodeRecord())
        record.failing_tasks.clear()
        record.cleared_tasks.clear()
        record.check_at = now + record.pause
        record.pause = min(2 * record.pause, _LONGEST_PAUSE)
        if evidence != self._capacity.usage_by_node[name].trouble:
            log.warning("node out of service", extra={"node": name, "evidence": evidence})
            self._set_trouble(transaction, name, evidence)

    def _set_trouble(self, transaction: SchedulerTransaction, name: str, trouble: str) -> None:
        self._capacity.set_trouble(name, trouble)
        transaction.devices.record_trouble(name, trouble)
