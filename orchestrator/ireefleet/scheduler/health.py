"""Checks of devices with the known-good suite: which are due, and what follows from each."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count

from ireefleet.scheduler.capacity import Capacity
from ireefleet.store.ledger import Ledger
from ireefleet_jobs.answers import Answer, Checked
from ireefleet_jobs.devices import Needs, Node
from ireefleet_jobs.job import JobLimits
from ireefleet_jobs.orders import Order
from ireefleet_jobs.tasks import CheckRequest

log = logging.getLogger(__name__)

_LIMITS = JobLimits(compile_timeout=120, run_timeout=20, device_timeout=0, memory=8 << 30)
_PAUSE_AFTER_A_LOSS = 2.0


@dataclass(frozen=True)
class Finding:
    device_id: str
    fault: str
    witnesses: list[int]
    """The tasks whose failures were waiting for it."""


@dataclass
class _Check:
    witnesses: list[int] = field(default_factory=list)
    not_before: float = 0
    is_fresh: bool = False


class Health:
    """A device takes no work from its arrival, or from a failure on it, until it is checked."""

    def __init__(self, term: int, capacity: Capacity, *, is_eager: bool) -> None:
        """Unless eager, a GPU is first checked when it is wanted: opening one takes a while."""
        self._capacity, self._is_eager = capacity, is_eager
        self._order_ids = (f"{term}-check-{id(self)}-{number}" for number in count())
        self._node_of: dict[str, str] = {}
        self._due: dict[str, _Check] = {}
        self._running: dict[str, tuple[str, _Check]] = {}

    def node_joined(self, node: Node) -> None:
        for device in node.devices:
            self._node_of[device.id] = node.name
            self._capacity.unproven.add(device.id)
            if self._is_eager or device.kind == "cpu":
                self.suspect(device.id)

    def node_left(self, name: str) -> list[int]:
        """The tasks that were waiting for checks there."""
        gone = {device for device, node in self._node_of.items() if node == name}
        orders = [id for id, (device, _) in self._running.items() if device in gone]
        checks = [self._running.pop(id)[1] for id in orders]
        checks += [self._due.pop(device) for device in gone & self._due.keys()]
        for device in gone:
            del self._node_of[device]
        self._capacity.unproven -= gone
        return [task_id for check in checks for task_id in check.witnesses]

    def suspect(self, device_id: str, *witnesses: int) -> None:
        """A check that is running began too early to count, so this asks for another."""
        self._due.setdefault(device_id, _Check()).witnesses += witnesses
        self._capacity.unproven.add(device_id)

    def refresh(self, ledger: Ledger) -> None:
        """Take in what operators have asked for."""
        self._capacity.set_out_of_service(ledger.devices.out_of_service())
        for device_id in self._idle(ledger.devices.pending_checks()):
            self.suspect(device_id)

    def start_checks(self, wanted: Iterable[Needs], now: float) -> list[tuple[str, Order]]:
        if not self._is_eager and (dormant := self._idle(self._capacity.unproven)):
            sites = (
                s for n in wanted for each in self._capacity.fit(n).sites.values() for s in each
            )
            for device_id in dormant & {site.device.id for site in sites if site.device}:
                self.suspect(device_id)
        orders = []
        for device_id in self._due.keys() - {device for device, _ in self._running.values()}:
            room, check = self._capacity.rooms[self._node_of[device_id]], self._due[device_id]
            if now >= check.not_before and device_id not in room.taken_devices:
                order = Order(
                    id=next(self._order_ids),
                    request=CheckRequest(software={}),
                    limits=_LIMITS,
                    device_id=device_id,
                    fresh=check.is_fresh,
                )
                self._running[order.id] = (device_id, self._due.pop(device_id))
                orders.append((room.node.name, order))
        return orders

    def is_check(self, order_id: str) -> bool:
        return order_id in self._running

    def check_ended(
        self, ledger: Ledger, order_id: str, answer: Answer | None, now: float
    ) -> Finding | None:
        """None where the check, or its lack of an answer, says nothing about the device."""
        device_id, check = self._running.pop(order_id)
        failure = answer and answer.failure
        is_lost = not answer or (failure and (failure.from_outside or failure.is_full))
        if is_lost or (failure and failure.in_used_child):
            self.suspect(device_id, *check.witnesses)
            self._due[device_id].not_before = now + _PAUSE_AFTER_A_LOSS * bool(is_lost)
            self._due[device_id].is_fresh = True
            return None
        assert isinstance(answer, Checked)
        fault = ""
        if failure:
            said = failure.message.partition(" If it ")[0]  # No job's limits apply here.
            fault = f"It failed the known-good suite ({failure.outcome}): {said}"
            log.warning("device quarantined", extra={"device": device_id, "evidence": fault})
        ledger.devices.record_check(device_id, fault, answer.not_run)
        if fault or not check.witnesses:
            self._capacity.set_out_of_service(ledger.devices.out_of_service())
        if device_id not in self._due:
            self._capacity.unproven.discard(device_id)
        return Finding(device_id, fault, check.witnesses)

    def _idle(self, device_ids: Iterable[str]) -> set[str]:
        """Those that are here, with no check due or running."""
        busy = self._due.keys() | {device for device, _ in self._running.values()}
        return {each for each in device_ids if each in self._node_of} - busy
