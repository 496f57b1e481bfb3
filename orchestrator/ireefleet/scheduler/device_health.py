"""Checks of devices with the known-good suite: which are due, and what follows from each."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count

from ireefleet.scheduler.capacity import Capacity
from ireefleet.store.scheduler_transaction import SchedulerTransaction
from ireefleet_jobs.base.faults import Failure, Fault, Owner
from ireefleet_jobs.devices import inventory
from ireefleet_jobs.devices.inventory import Device, Needs, Node
from ireefleet_jobs.protocol.running import DeviceChecked, DeviceCheckRequest
from ireefleet_jobs.protocol.tasks import Answer, Order
from ireefleet_jobs.resolve.job import JobLimits

log = logging.getLogger(__name__)

CHECK_LIMITS = JobLimits(compile_timeout=120, run_timeout=20, device_timeout=0, memory=8 << 30)

_MOST_UNFINISHED = 3
"""Checks in a row. Each that times out doubles the next one's time, and the last means a hang."""
_PASSES_TO_RETURN = 3
"""In a row, each in a new process: a device that fails now and then is still faulty."""
_FIRST_RECHECK, _LATEST_RECHECK = 10.0, 3600.0
_LATEST_REPEAT = 30.0
_IDLE_BOARD_RECHECK = 60.0
"""Nothing else would show that a board has been switched off."""
_LONGEST_LAG = 3.0
"""A node's GPUs enter service together, or the first to pass would get all of a short job. They
wait this long for the next one to pass, and no longer, since it may hang."""
_IF_UNCHECKABLE = {Owner.NODE: Fault.NODES_GONE, Owner.IREEFLEET: Fault.INTERNAL}
_SHORT_OF_MEMORY = (Fault.MEMORY_LIMIT, Fault.MEMORY_REFUSED)


@dataclass(frozen=True)
class CheckResult:
    device_id: str
    fault: str
    held_tasks: list[int]
    """The tasks whose failures were waiting for it."""
    is_conclusive: bool = True


@dataclass
class _DueCheck:
    held_tasks: list[int] = field(default_factory=list)
    not_before: float = 0
    is_fresh: bool = False
    frees_memory: bool = False


@dataclass
class _DeviceRecord:
    """What the checks of one device have shown since its node joined."""

    node: str
    device: Device
    active_at: float | None = None
    """Of a board: when it was last seen with work or a check."""
    is_new: bool = True
    """No check of it has ended yet."""
    faults: int = 0
    passes: int = 0
    unfinished: int = 0
    timeouts: int = 0
    """These three count the latest checks, in a row."""


class DeviceHealth:
    """A device takes no work from its arrival, or from a failure on it, until it is checked."""

    def __init__(self, term: int, capacity: Capacity, *, is_eager: bool) -> None:
        """An emulator is first checked when it is wanted, since its runtime may be a download.
        Unless eager, so is a GPU: opening one takes a while."""
        self._capacity, self._is_eager = capacity, is_eager
        self._order_ids = (f"{term}-check-{id(self)}-{number}" for number in count())
        self._records: dict[str, _DeviceRecord] = {}
        self._quarantined: set[str] = set()
        self._boards: set[str] = set()
        self._due: dict[str, _DueCheck] = {}
        self._running: dict[str, tuple[str, _DueCheck]] = {}
        self._entering: dict[str, float] = {}
        """The GPUs that have passed their first check and wait for the others, with when."""

    @property
    def is_rechecking(self) -> bool:
        """Whether a device that came in quarantine, or unreached, may be about to enter service."""
        checked = (self._records[device_id] for device_id, _ in self._running.values())
        if any(record.is_new and "unreached" in record.device.facts for record in checked):
            return True
        records = (self._records[each] for each in self._quarantined & self._records.keys())
        return any(not (record.faults or record.unfinished) for record in records)

    def node_joined(self, node: Node) -> None:
        for device in node.devices:
            self._records[device.id] = _DeviceRecord(node.name, device)
            self._capacity.unproven.add(device.id)
            if device.is_attached and device.card:
                self._boards.add(device.id)
            if (self._is_eager or device.kind == "cpu") and not device.is_emulated:
                self.suspect(device.id)

    def node_left(self, name: str) -> list[int]:
        """The tasks that were waiting for checks there."""
        held_tasks, gone = self.take_held_tasks(name), self._devices_of(name)
        self._running = {id: each for id, each in self._running.items() if each[0] not in gone}
        for device in gone:
            del self._records[device]
            self._due.pop(device, None)
            self._entering.pop(device, None)
            self._capacity.uncheckable.pop(device, None)
        self._capacity.unproven -= gone
        self._boards -= gone
        return held_tasks

    def take_held_tasks(self, name: str) -> list[int]:
        """The tasks that wait for checks on a node, which now need not report to them."""
        devices, held_tasks = self._devices_of(name), []
        for device, check in (*self._running.values(), *self._due.items()):
            if device in devices:
                held_tasks += check.held_tasks
                check.held_tasks = []
        return held_tasks

    def suspect(self, device_id: str, *held_tasks: int) -> None:
        """A check that is running began too early to count, so this asks for another."""
        self._due.setdefault(device_id, _DueCheck()).held_tasks += held_tasks
        self._entering.pop(device_id, None)
        self._capacity.unproven.add(device_id)

    def refresh(self, transaction: SchedulerTransaction) -> None:
        """Take in what operators have asked for."""
        self._read_service(transaction)
        running = {device for device, _ in self._running.values()}
        for device_id in (self._records.keys() & transaction.devices.pending_checks()) - running:
            self.suspect(device_id)
            self._due[device_id].not_before = 0
        for device_id in self._idle(self._quarantined):
            self.suspect(device_id)

    def start_checks(self, wanted: Iterable[Needs], now: float) -> list[tuple[str, Order]]:
        self._let_gpus_enter(now)
        self._recheck_idle_boards(now)
        unchecked = self._capacity.unproven - self._entering.keys()
        wanted = [needs for needs in wanted if needs.may_emulate or not self._is_eager]
        if wanted and (dormant := self._idle(unchecked)):
            fitting = (each for needs in wanted for each in self._capacity.fit(needs))
            for device_id in dormant & {each.device.id for each in fitting if each.device}:
                self.suspect(device_id)
        orders = []
        for device_id in self._due.keys() - {device for device, _ in self._running.values()}:
            record, check = self._records[device_id], self._due[device_id]
            node_usage = self._capacity.usage_by_node[record.node]
            if (
                now >= check.not_before
                and device_id not in node_usage.taken_devices
                and not node_usage.trouble
            ):
                seconds = CHECK_LIMITS.run_timeout * 2**record.timeouts
                order = Order(
                    id=next(self._order_ids),
                    request=DeviceCheckRequest(software={}),
                    limits=CHECK_LIMITS.replace(run_timeout=seconds),
                    device_id=device_id,
                    fresh=check.is_fresh,
                    frees_memory=check.frees_memory,
                )
                self._running[order.id] = (device_id, self._due.pop(device_id))
                orders.append((record.node, order))
        return orders

    def node_of_check(self, order_id: str) -> str | None:
        """Give the node of a running check, or None if the order is no such check."""
        running = self._running.get(order_id)
        return self._records[running[0]].node if running else None

    def check_ended(
        self, transaction: SchedulerTransaction, order_id: str, answer: Answer | None, now: float
    ) -> CheckResult | None:
        """Take in the end of a check, and give what it says about the device, if anything yet."""
        device_id, check = self._running.pop(order_id)
        record, failure = self._records[device_id], answer.failure if answer else None
        was_new = record.is_new
        record.is_new = False
        if answer is None or (failure and failure.in_used_child):
            self._repeat(device_id, check, now + 2 * (answer is None))
            return None
        if failure:
            record.timeouts += failure.code is Fault.TIME_LIMIT
            if not self._shows_a_fault(failure, record):
                return self._unfinished(transaction, device_id, check, failure, now)
        record.unfinished = record.timeouts = 0
        self._capacity.uncheckable.pop(device_id, None)
        if failure:
            return self._failed(transaction, device_id, check, failure, now)
        assert isinstance(answer, DeviceChecked)
        finding = self._passed(transaction, device_id, check, answer)
        if device_id not in self._due and was_new and record.device.card:
            self._entering[device_id] = now
        elif device_id not in self._due:
            self._capacity.unproven.discard(device_id)
        return finding

    def _recheck_idle_boards(self, now: float) -> None:
        for device_id in self._boards if self._is_eager else ():
            record = self._records[device_id]
            usage = self._capacity.usage_by_node[record.node].usage[record.device.physical]
            if usage.tasks or record.active_at is None or device_id in self._capacity.unproven:
                record.active_at = now
            elif now - record.active_at > _IDLE_BOARD_RECHECK:
                self.suspect(device_id)

    def _let_gpus_enter(self, now: float) -> None:
        if not self._entering:
            return
        checked = (self._records[device_id] for device_id, _ in self._running.values())
        awaited = {(r.node, r.device.kind) for r in checked if r.is_new and r.device.card}
        groups = {
            id: (self._records[id].node, self._records[id].device.kind) for id in self._entering
        }
        latest = {groups[id]: at for id, at in self._entering.items()}
        for device_id, group in groups.items():
            if group not in awaited or now - latest[group] > _LONGEST_LAG:
                del self._entering[device_id]
                self._capacity.unproven.discard(device_id)

    @staticmethod
    def _shows_a_fault(failure: Failure, record: _DeviceRecord) -> bool:
        if failure.code is Fault.TIME_LIMIT:
            return record.timeouts >= _MOST_UNFINISHED
        return failure.blames_program and failure.code not in _SHORT_OF_MEMORY

    def _unfinished(
        self,
        transaction: SchedulerTransaction,
        device_id: str,
        check: _DueCheck,
        failure: Failure,
        now: float,
    ) -> CheckResult | None:
        """Repeat an unfinished check, ever less often. After a few, tasks stop waiting for it."""
        record = self._records[device_id]
        usage = self._capacity.usage_by_node[record.node].usage[record.device.physical]
        is_short = failure.code in _SHORT_OF_MEMORY
        is_full_of_our_work = is_short and bool(record.device.card and usage.tasks)
        record.unfinished += not is_full_of_our_work
        self._repeat(device_id, check, now + _doubled(0.5, record.unfinished, _LATEST_REPEAT))
        self._due[device_id].frees_memory = is_short
        is_offline = failure.code is Fault.DEVICE_ERROR
        if record.unfinished < _MOST_UNFINISHED and not is_offline:
            return None
        why = failure.message if is_offline else f"Its check could not finish: {failure.message}"
        if failure.code is Fault.MEMORY_REFUSED and record.device.card:
            why = (
                f"It is busy: other programs seem to leave no room for its check. {failure.message}"
            )
        code = _IF_UNCHECKABLE.get(failure.policy.owner, Fault.DEVICE_GONE)
        self._capacity.uncheckable[device_id] = Failure.of(
            code, f"{device_id} takes no work. {why}"
        )
        transaction.devices.record_check(device_id, "", why, is_offline=is_offline)
        held_tasks = self._due[device_id].held_tasks
        self._due[device_id].held_tasks = []
        return CheckResult(device_id, "", held_tasks, is_conclusive=False)

    def _failed(
        self,
        transaction: SchedulerTransaction,
        device_id: str,
        check: _DueCheck,
        failure: Failure,
        now: float,
    ) -> CheckResult:
        record = self._records[device_id]
        record.faults += 1
        record.passes = 0
        fault = f"It failed the known-good suite ({failure.outcome}): {failure.message}"
        log.warning("device quarantined", extra={"device": device_id, "evidence": fault})
        transaction.devices.record_check(device_id, fault, "")
        self._read_service(transaction)
        if record.device.card and record.faults == 1:  # The same card, seen through another API.
            for twin in self._devices_of(record.node) - self._quarantined:
                if self._records[twin].device.card == record.device.card:
                    self.suspect(twin)
        later = self._due.pop(device_id, _DueCheck())
        pause = _doubled(_FIRST_RECHECK, record.faults - 1, _LATEST_RECHECK)
        self._repeat(device_id, _DueCheck(), now + pause)
        return CheckResult(device_id, fault, check.held_tasks + later.held_tasks)

    def _passed(
        self,
        transaction: SchedulerTransaction,
        device_id: str,
        check: _DueCheck,
        answer: DeviceChecked,
    ) -> CheckResult:
        record = self._records[device_id]
        if device_id in self._quarantined:
            record.passes += 1
            if record.passes < _PASSES_TO_RETURN:
                self._repeat(device_id, _DueCheck(), 0)
                return CheckResult(device_id, "", check.held_tasks)
            log.info("device back in service", extra={"device": device_id})
            transaction.devices.end_quarantine(
                device_id, f"It passed {record.passes} checks in a row."
            )
            record.passes = 0
        transaction.devices.record_check(device_id, "", answer.not_run)
        if not check.held_tasks:
            self._read_service(transaction)
        return CheckResult(device_id, "", check.held_tasks)

    def _repeat(self, device_id: str, check: _DueCheck, not_before: float) -> None:
        self.suspect(device_id, *check.held_tasks)
        self._due[device_id].not_before = not_before
        self._due[device_id].is_fresh = True

    def _read_service(self, transaction: SchedulerTransaction) -> None:
        reasons = transaction.devices.out_of_service()
        self._quarantined = {
            id for id, why in reasons.items() if why == inventory.Health.QUARANTINED
        }
        self._capacity.set_out_of_service(reasons)

    def _devices_of(self, name: str) -> set[str]:
        return {device for device, record in self._records.items() if record.node == name}

    def _idle(self, device_ids: Iterable[str]) -> set[str]:
        """Pick the devices that are here, and have no check due or running."""
        busy = self._due.keys() | {device for device, _ in self._running.values()}
        return {each for each in device_ids if each in self._records} - busy


def _doubled(first: float, times: int, most: float) -> float:
    return min(first * 2.0 ** min(times, 30), most)
