"""Work that nothing in service can run: since when, why, and when to stop waiting."""

from collections.abc import Collection, Iterable

from ireefleet.scheduler.capacity import Capacity
from ireefleet.scheduler.lifecycle import Task
from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.devices.health import Health
from ireefleet_jobs.devices.inventory import Needs
from ireefleet_jobs.planning.matching import (
    explain_lack,
    unplaceable,
    waits_for_a_drain,
    why_work_waits,
)

_PATIENCE_WITH_TROUBLE = 60.0
"""The least that work waits for a site which is there, and may come back by itself."""


class UnservedWork:
    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._since: dict[Needs, float] = {}

    def update(self, waiting: Iterable[Needs], now: float) -> list[Needs]:
        """Those among them that are unserved."""
        unserved = [needs for needs in waiting if not self._capacity.serves(needs)]
        drained = {each for each in unserved if waits_for_a_drain(each, self._capacity.nodes)}
        # The time of a drain does not count against `device_timeout`.
        self._since = {n: now if n in drained else self._since.get(n, now) for n in unserved}
        return unserved

    def verdict(self, task: Task, now: float) -> Failure | None:
        """None while the task is to go on waiting."""
        needs, nodes, instead = task.needs, self._capacity.nodes, task.spec.instead
        waited, patience = now - self._since[needs], task.limits.device_timeout
        if trouble := self._capacity.trouble_with(needs):
            return trouble if waited >= max(patience, _PATIENCE_WITH_TROUBLE) else None
        is_quarantined = any(
            node.out_of_service.get(needs.device_id) == Health.QUARANTINED for node in nodes
        )
        may_move = instead is not None and bool(self._capacity.fit(instead).sites)
        if waited < patience and not (is_quarantined or may_move):
            return None
        if not (needs.device_id or task.outcomes):
            return unplaceable(needs, nodes)
        code = Fault.DEVICE_GONE if needs.code else Fault.NODES_GONE
        return Failure.of(code, explain_lack(needs, nodes))

    def lack(self, tasks: Collection[Task]) -> str:
        for needs in self._since:
            if any(task.needs == needs for task in tasks):
                trouble = self._capacity.trouble_with(needs)
                return trouble.message if trouble else why_work_waits(needs, self._capacity.nodes)
        return ""
