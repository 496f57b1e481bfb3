"""One pass of the scheduler: events in, one transaction, orders out."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from ireefleet.executors.demand import Demand
from ireefleet.executors.events import (
    ClusterUnreachable,
    Event,
    InputDamaged,
    NodeJoined,
    NodeLeft,
    NodesProbed,
    OrderReplied,
    OrderReturned,
    OrderWaits,
    ResourcesOffered,
)
from ireefleet.scheduler.audits import CacheAudit, CacheAudited
from ireefleet.scheduler.capacity import Capacity
from ireefleet.scheduler.demand import demand_of
from ireefleet.scheduler.device_health import DeviceHealth
from ireefleet.scheduler.lifecycle import Claim
from ireefleet.scheduler.node_health import NodeHealth
from ireefleet.scheduler.task_table import TaskTable
from ireefleet.scheduler.waiting import STARTING, why_fleet_is_idle, why_job_waits
from ireefleet.store import Store
from ireefleet.store.database import SupersededError
from ireefleet.store.scheduler_transaction import (
    SchedulerTransaction,
    open_jobs,
    read_job,
    scheduler_transaction,
)
from ireefleet_jobs.base.errors import UnavailableError
from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.planning.plan import Plan
from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.protocol.orders import Order
from ireefleet_jobs.protocol.tasks import FinishedTask, TaskSpec
from ireefleet_workers.base.software import own_build

log = logging.getLogger(__name__)

_HEARTBEAT = 1.0
_ADVANCES_PER_PASS = 50


@dataclass
class Instructions:
    """What the cluster is to do, now that the store has it in writing."""

    orders: list[tuple[str, Order]] = field(default_factory=list)
    aborts: list[str] = field(default_factory=list)
    audits: list[CacheAudit] = field(default_factory=list)
    demand: Demand | None = None


@dataclass
class _OpenJob:
    claim: Claim
    round: int
    plan: Plan
    waiting: str | None = None
    has_started: bool = False
    audits: dict[CacheAudit, str] = field(default_factory=dict)
    """Those that are out, or else why each has to be repeated."""


class Engine:
    """Holds nothing that the store does not: after any failure, drop it and make another."""

    def __init__(self, store: Store, term: int, *, for_server: bool = False) -> None:
        self._store, self._term, self._for_server = store, term, for_server
        self._capacity = Capacity()
        self._health = DeviceHealth(term, self._capacity, is_eager=for_server)
        self._node_health = NodeHealth(term, self._capacity)
        self._table = TaskTable(
            term, own_build(), self._capacity, self._health, self._task_finished
        )
        self._why_unprobed = STARTING
        self._blocked: dict[str, str] = {}
        """Why orders wait on their nodes, by their ids."""
        self._jobs: dict[str, _OpenJob] = {}
        self._to_plan: dict[str, None] = {}
        """The jobs whose plans may go further, in order."""
        self._are_nodes_probed = False
        self._last_heartbeat = float("-inf")
        with scheduler_transaction(store, term, STARTING) as transaction:
            self._follows_a_failure = transaction.take_over()

    @property
    def has_more_to_plan(self) -> bool:
        return bool(self._to_plan)

    @property
    def has_running_tasks(self) -> bool:
        return any(task.claims for task in self._table.running.values())

    def step(
        self, events: Sequence[Event | CacheAudited], now: float, *, draining: bool = False
    ) -> Instructions:
        """`draining` takes in what ends but starts nothing."""
        instructions = Instructions()
        if self._follows_a_failure:  # What its predecessor knew of recent losses is gone too.
            self._follows_a_failure = False
            self._table.recent_losses.disturb(now)
        rounds = open_jobs(self._store, for_server=self._for_server)
        ended = [id for id, job in self._jobs.items() if rounds.get(id) != job.round]
        new = self._open({id: n for id, n in rounds.items() if id in ended or id not in self._jobs})
        is_due = now - self._last_heartbeat >= _HEARTBEAT
        if not (events or is_due or ended or new or self._to_plan):
            return instructions
        with scheduler_transaction(self._store, self._term, self._why_idle()) as transaction:
            for job_id in ended:
                instructions.aborts += self._drop(transaction, job_id)
            self._jobs |= new
            self._mark_for_planning(new)
            for event in events:
                with self._ending_on_error(transaction, self._jobs_of(event), instructions):
                    self._take_in(transaction, event, now, instructions)
            if is_due or new:
                self._health.refresh(transaction)
            if is_due:
                self._keep_time(transaction, now, instructions)
            self._plan(transaction, now, instructions)
            if not draining:
                instructions.orders = self._node_health.start_checks(now)
                instructions.orders += self._health.start_checks(self._table.backlog.counts, now)
                instructions.orders += self._table.start_attempts(transaction)
            if is_due:
                instructions.demand = self._demand()
            self._publish(transaction, instructions, explain=is_due)
        return instructions

    @contextmanager
    def _ending_on_error(
        self, transaction: SchedulerTransaction, job_ids: Sequence[str], instructions: Instructions
    ) -> Iterator[None]:
        """Or one bad job would stop the queue for everyone, again after every restart."""
        try:
            yield
        except (UnavailableError, SupersededError):
            raise
        except Exception as error:
            if not job_ids:
                raise
            for job_id in job_ids:
                transaction.fail_job(job_id, error)
                if job_id in self._jobs:
                    instructions.aborts += self._drop(transaction, job_id)

    def _jobs_of(self, event: Event | CacheAudited) -> list[str]:
        if isinstance(event, CacheAudited):
            return [event.audit.job_id]
        if isinstance(event, OrderReplied | OrderReturned | InputDamaged):
            task = self._table.running.get(event.order_id)
            return list(task.claims) if task else []
        return []

    def _keep_time(
        self, transaction: SchedulerTransaction, now: float, instructions: Instructions
    ) -> None:
        """What ends by the clock, or is tried again by it."""
        self._last_heartbeat = now
        self._table.rebook_slow_tasks()
        self._mark_for_planning(id for id, job in self._jobs.items() if job.plan.sought)
        if self._are_nodes_probed and not self._health.is_rechecking:
            self._table.expire_unserved(transaction, now)
        for job in self._jobs.values():
            for audit in [each for each, problem in job.audits.items() if problem]:
                job.waiting, job.audits[audit] = job.audits[audit], ""
                transaction.note_waiting(job.claim.job_id, job.waiting)
                instructions.audits.append(audit)

    def _demand(self) -> Demand:
        counts = Counter(self._table.backlog.counts)
        for job in self._jobs.values():
            counts.update(job.plan.sought)
        return demand_of(counts, self._capacity.has_the_like_of)

    def _open(self, rounds: dict[str, int]) -> dict[str, _OpenJob]:
        """Before the pass's transaction, since a large job takes seconds to read."""
        opened = {}
        for job_id, round in rounds.items():
            try:
                job, submitter, findings = read_job(self._store, job_id)
                plan = Plan(job_id, job, own_build(), findings)
                opened[job_id] = _OpenJob(Claim(job_id, submitter, job.priority), round, plan)
            except UnavailableError:
                raise
            except Exception as error:
                with scheduler_transaction(
                    self._store, self._term, self._why_idle()
                ) as transaction:
                    transaction.fail_job(job_id, error)
        return opened

    def _mark_for_planning(self, job_ids: Iterable[str]) -> None:
        self._to_plan |= dict.fromkeys(job_ids)

    def _publish(
        self, transaction: SchedulerTransaction, instructions: Instructions, *, explain: bool
    ) -> None:
        """Write down which jobs run, and now and then why the others wait."""
        at_work = (task for id, task in self._table.running.items() if id not in self._blocked)
        running = {id: claim for task in at_work for id, claim in task.claims.items()}
        for job_id in list(self._jobs if explain else running):
            job = self._jobs[job_id]
            if job_id in running and not job.has_started:
                job.has_started = True
                transaction.mark_started(job_id)
            why = ""
            if job_id not in running:
                with self._ending_on_error(transaction, [job_id], instructions):
                    why = self._why_waiting(job, running.values())
            if why != job.waiting:
                job.waiting = why
                transaction.note_waiting(job_id, why)

    def _why_waiting(self, job: _OpenJob, running: Collection[Claim]) -> str:
        if not self._are_nodes_probed:
            return self._why_unprobed
        if job.audits and job.waiting:
            return job.waiting
        job_id = job.claim.job_id
        lack = job.plan.lack(self._capacity.nodes) or self._table.lack(job_id)
        orders = self._table.running
        own = [
            why for id, why in self._blocked.items() if id in orders and job_id in orders[id].claims
        ]
        blocked = own if own or running else self._blocked.values()
        unchecked = self._table.awaited_check(job_id)
        return why_job_waits(job.claim, lack, unchecked, blocked, running, self._capacity)

    def _why_idle(self) -> str:
        return why_fleet_is_idle(self._capacity) if self._are_nodes_probed else self._why_unprobed

    def _take_in(
        self,
        transaction: SchedulerTransaction,
        event: Event | CacheAudited,
        now: float,
        instructions: Instructions,
    ) -> None:
        match event:
            case OrderReplied() | OrderReturned():
                self._order_ended(transaction, event, now, instructions)
            case OrderWaits(order_id, ""):
                self._blocked.pop(order_id, None)
            case OrderWaits(order_id, reason):
                self._blocked[order_id] = reason
            case CacheAudited():
                self._audited(transaction, event)
            case InputDamaged():
                self._rebuild(transaction, event, now, instructions)
            case NodeJoined(node):
                transaction.devices.record_node(node)
                log.info("node joined", extra={"node": node.name, "unusable": node.unusable})
                if not node.unusable:
                    self._capacity.join(node)
                    self._health.node_joined(node)
                    self._health.refresh(transaction)
                    self._mark_for_planning(self._jobs)
            case NodeLeft(name, reason, is_orderly):
                failure = Failure.of(Fault.NODE_LOST, f"Node {name} was lost under it: {reason}.")
                if is_orderly:
                    failure = Failure.of(Fault.NODE_STOPPED, f"Node {name} was stopped under it.")
                self._table.node_left(transaction, name, failure, now)
                self._node_health.node_left(name)
                self._blocked = {id: why for id, why in self._blocked.items() if self._is_out(id)}
                transaction.devices.record_departure(name, reason)
                log.warning("node left", extra={"node": name, "reason": reason})
            case ResourcesOffered(name, slots, taken_devices):
                self._capacity.offer(name, slots, taken_devices)
            case NodesProbed(is_whole):
                self._are_nodes_probed = is_whole
                self._mark_for_planning(self._jobs)
            case ClusterUnreachable(reason):
                if reason != self._why_unprobed:
                    log.warning("the cluster is away", extra={"reason": reason})
                self._why_unprobed = reason

    def _is_out(self, order_id: str) -> bool:
        return (
            order_id in self._table.running
            or self._node_health.is_check(order_id)
            or self._health.node_of_check(order_id) is not None
        )

    def _order_ended(
        self,
        transaction: SchedulerTransaction,
        event: OrderReplied | OrderReturned,
        now: float,
        instructions: Instructions,
    ) -> None:
        order_id = event.order_id
        answer = event.reply.answer if isinstance(event, OrderReplied) else None
        self._blocked.pop(order_id, None)
        if self._node_health.is_check(order_id):
            self._node_health.check_ended(transaction, order_id, answer, now)
            return
        task, checked_node = self._table.running.get(order_id), self._health.node_of_check(order_id)
        node = task.node if task else checked_node
        if node and answer:
            for name in self._node_health.take_in(transaction, node, task, answer.failure, now):
                self._table.start_over(transaction, self._health.take_held_tasks(name))
        if checked_node:
            if isinstance(event, OrderReplied) and answer and answer.failure:
                fields = {"node": node, "reason": answer.failure.message, "log": event.reply.log}
                log.info("a check did not pass", extra=fields)
            if finding := self._health.check_ended(transaction, order_id, answer, now):
                instructions.aborts += self._table.device_checked(transaction, finding)
        elif isinstance(event, OrderReplied):
            self._table.attempt_ended(transaction, event, now)
        else:
            self._table.take_back(transaction, order_id)

    def _audited(self, transaction: SchedulerTransaction, event: CacheAudited) -> None:
        job = self._jobs.get(event.audit.job_id)
        if job is None or event.audit not in job.audits:
            return
        if isinstance(event.error, UnavailableError):
            job.audits[event.audit] = f"It waits for its cached work. {event.error}"
            return
        if event.error:
            raise event.error
        del job.audits[event.audit]
        with transaction.all_or_nothing():
            self._table.request(transaction, job.claim, event.audit.specs)

    def _rebuild(
        self,
        transaction: SchedulerTransaction,
        event: InputDamaged,
        now: float,
        instructions: Instructions,
    ) -> None:
        """Plan a job again without the work that made a damaged artifact, so it is made anew."""
        task = self._table.running.get(event.order_id)
        job_ids = [
            id
            for id in (task.claims if task else ())
            if transaction.unlink_makers(id, event.digest)
        ]
        if not job_ids:  # It was an upload, which only its submitter can replace.
            message = (
                f"A file of this job was damaged in the store ({event.digest}). Submit it again."
            )
            self._table.fail(
                transaction, event.order_id, Failure.of(Fault.UPLOAD_DAMAGED, message), now
            )
        self._table.interrupt(transaction, event.order_id)
        for job_id in job_ids:
            instructions.aborts += self._drop(transaction, job_id)

    def _plan(
        self, transaction: SchedulerTransaction, now: float, instructions: Instructions
    ) -> None:
        for _ in range(_ADVANCES_PER_PASS):
            if (job_id := next(iter(self._to_plan), None)) is None:
                return
            with self._ending_on_error(transaction, [job_id], instructions):
                if self._advance(transaction, job_id, now, instructions):
                    return

    def _advance(
        self, transaction: SchedulerTransaction, job_id: str, now: float, instructions: Instructions
    ) -> bool:
        """Whether that took a whole slice, which is enough planning for one pass."""
        job = self._jobs[job_id]
        del self._to_plan[job_id]
        nodes = self._capacity.nodes if self._are_nodes_probed else None
        advance = job.plan.advance(nodes, now, may_give_up=not self._health.is_rechecking)
        if advance.verdicts or job.plan.is_finished:
            transaction.add_results(
                job_id, job.round, advance.verdicts, is_last=job.plan.is_finished
            )
        if advance.tasks or advance.findings or advance.notes:
            with transaction.all_or_nothing():
                transaction.add_findings(job_id, advance.findings)
                transaction.add_notes(job_id, advance.notes)
                self._request(transaction, job, advance.tasks, instructions)
        if job.plan.is_finished:
            log.info("job finished", extra={"job": job_id, "submitter": job.claim.submitter})
            self._drop(transaction, job_id)
            return False
        if advance.was_cut_short:
            self._mark_for_planning([job_id])
        return advance.was_cut_short

    def _request(
        self,
        transaction: SchedulerTransaction,
        job: _OpenJob,
        specs: dict[str, TaskSpec],
        instructions: Instructions,
    ) -> None:
        """Those whose cached answers have artifacts wait until these are seen to be whole."""
        made = transaction.cached_artifacts(
            [key for key, spec in specs.items() if spec.request.cacheable]
        )
        if made:
            digests = {digest for each in made.values() for digest in each}
            audit = CacheAudit(
                job.claim.job_id,
                {key: specs.pop(key) for key in list(specs) if key in made},
                digests,
            )
            job.audits[audit] = ""
            instructions.audits.append(audit)
        if specs:
            self._table.request(transaction, job.claim, specs)

    def _drop(self, transaction: SchedulerTransaction, job_id: str) -> list[str]:
        del self._jobs[job_id]
        self._to_plan.pop(job_id, None)
        return self._table.withdraw(transaction, job_id)

    def _task_finished(self, job_id: str, key: str, done: FinishedTask[Answer]) -> None:
        self._jobs[job_id].plan.task_finished(key, done)
        self._mark_for_planning([job_id])
