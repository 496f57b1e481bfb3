"""Work that waits for a node: when to give up on it, and what Ray's autoscaler is told of it."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping

from ireefleet.executors.executor import Demand, ResourceShape
from ireefleet.scheduler.capacity import Capacity
from ireefleet.scheduler.lifecycle import Task
from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.devices.inventory import Health, Needs
from ireefleet_jobs.iree.backends import BACKENDS
from ireefleet_jobs.planning.matching import (
    PROBED_FACTS,
    explain_lack,
    unplaceable,
    waits_for_a_drain,
    why_work_waits,
)

_PATIENCE_WITH_TROUBLE = 60.0
"""The least that work waits for a placement which is there, and may come back by itself."""
_WORD = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"


class UnservedWork:
    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._since: dict[Needs, float] = {}

    def update(self, waiting: Iterable[Needs], now: float) -> list[Needs]:
        """Pick the waiting needs that nothing serves, and note since when."""
        unserved = [needs for needs in waiting if not self._capacity.serves(needs)]
        drained = {each for each in unserved if waits_for_a_drain(each, self._capacity.nodes)}
        # The time of a drain does not count against `device_timeout`.
        self._since = {n: now if n in drained else self._since.get(n, now) for n in unserved}
        return unserved

    def failure_of(self, task: Task, now: float) -> Failure | None:
        """Give the failure of a task that has waited long enough, or None while it is to wait."""
        needs, nodes, fallback_needs = task.needs, self._capacity.nodes, task.spec.fallback_needs
        waited, patience = now - self._since[needs], task.limits.device_timeout
        if trouble := self._capacity.trouble_with(needs):
            return trouble if waited >= max(patience, _PATIENCE_WITH_TROUBLE) else None
        is_quarantined = any(
            node.out_of_service.get(needs.device_id) == Health.QUARANTINED for node in nodes
        )
        may_move = fallback_needs is not None and bool(
            self._capacity.fit(fallback_needs).placements
        )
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


_LABEL = re.compile(rf"([a-z0-9]([a-z0-9.-]{{0,251}}[a-z0-9])?/)?{_WORD}=({_WORD})?", re.ASCII)
"""Ray refuses a request that has any other, or reads it as an operator."""


def demand_of(waiting: Mapping[Needs, int], fits_a_node: Callable[[Needs], bool]) -> Demand:
    """Work that no new node would help is left out: it is bound to one device or one node, or to
    a label that no node can have."""
    wanted = Counter[ResourceShape]()
    for needs, count in waiting.items():
        labels = tuple(sorted(each for each in needs.on if each[0] not in PROBED_FACTS))
        is_bound = needs.device_id or "node" in dict(needs.on)
        if not is_bound and all(_LABEL.fullmatch(f"{k}={v}") for k, v in labels):
            is_gpu = needs.code is not None and BACKENDS[needs.code.kind].is_gpu
            has_gpu = is_gpu and ("software", "true") not in needs.on
            wanted[ResourceShape(has_gpu, labels, fits_a_node(needs))] += count
    return wanted
