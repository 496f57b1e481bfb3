"""One pass of the scheduler: events in, one transaction, orders out."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from ireefleet.cluster.events import (
    Event,
    InputDamaged,
    NodeJoined,
    NodeLeft,
    Offered,
    Replied,
    Returned,
    Surveyed,
    Unreachable,
)
from ireefleet.scheduler.board import Board
from ireefleet.scheduler.capacity import Capacity
from ireefleet.scheduler.demand import Bundle, bundles_for
from ireefleet.scheduler.health import Health
from ireefleet.scheduler.lifecycle import Claim
from ireefleet.store import Store
from ireefleet.store.ledger import Ledger, ledger, open_jobs, read_job
from ireefleet_jobs.answers import Answer
from ireefleet_jobs.orders import Order, Reply
from ireefleet_jobs.outcomes import Failure, Outcome
from ireefleet_jobs.planning.plan import Plan
from ireefleet_jobs.tasks import Done

log = logging.getLogger(__name__)

_HEARTBEAT = 1.0
_REST = 5.0
_ADVANCES_PER_PASS = 50


@dataclass
class Instructions:
    """What the cluster is to do, now that the store has it in writing."""

    orders: list[tuple[str, Order]] = field(default_factory=list)
    aborts: list[str] = field(default_factory=list)
    demand: tuple[Bundle, ...] | None = None


@dataclass
class _OpenJob:
    claim: Claim
    round: int
    plan: Plan
    waiting: str | None = None
    has_started: bool = False


class Engine:
    """Holds nothing that the store does not: after any failure, drop it and make another."""

    def __init__(self, store: Store, term: int, *, for_server: bool = False) -> None:
        self._store, self._term, self._for_server = store, term, for_server
        self._capacity = Capacity()
        self._health = Health(term, self._capacity, is_eager=for_server)
        self._board = Board(term, self._capacity, self._health, self._task_finished)
        self._why_unsurveyed = "The nodes are starting."
        self._why_resting = ""
        self._jobs: dict[str, _OpenJob] = {}
        self._stirred: dict[str, None] = {}
        """The jobs whose plans may go further, in order."""
        self._is_surveyed = False
        self._last_heartbeat = float("-inf")
        with ledger(store, term) as book:
            book.take_over()

    @property
    def has_more_to_plan(self) -> bool:
        return bool(self._stirred)

    @property
    def has_running_tasks(self) -> bool:
        return any(task.claims for task in self._board.running.values())

    def step(self, events: Sequence[Event], now: float, *, draining: bool = False) -> Instructions:
        """`draining` takes in what ends but starts nothing."""
        instructions = Instructions()
        rounds = open_jobs(self._store, for_server=self._for_server)
        ended = [id for id, job in self._jobs.items() if rounds.get(id) != job.round]
        new = {
            id: self._open(id, n) for id, n in rounds.items() if id in ended or id not in self._jobs
        }
        is_due = now - self._last_heartbeat >= _HEARTBEAT
        if not (events or is_due or ended or new or self._stirred):
            return instructions
        with ledger(self._store, self._term) as book:
            for job_id in ended:
                instructions.aborts += self._drop(book, job_id)
            self._jobs |= new
            self._stir(new)
            for event in events:
                self._take_in(book, event, now, instructions)
            if is_due or new:
                self._health.refresh(book)
            if is_due:
                self._keep_time(book, now)
            for _ in range(_ADVANCES_PER_PASS):
                if self._stirred and self._advance(
                    book, next(iter(self._stirred)), now, instructions
                ):
                    break
            if not draining:
                instructions.orders = self._health.start_checks(self._board.backlog.counts, now)
                instructions.orders += self._board.start_attempts(book)
            if is_due:
                instructions.demand = self._demand()
            self._publish(book, explain=is_due)
        return instructions

    def _keep_time(self, book: Ledger, now: float) -> None:
        """What ends by the clock: waiting for a device, and a node's rest."""
        self._last_heartbeat = now
        self._board.rebook_slow_tasks()
        self._stir(id for id, job in self._jobs.items() if job.plan.sought)
        if self._is_surveyed:
            self._board.expire_unplaceable(book, now)
        for name, room in self._capacity.rooms.items():
            if 0 < room.rests_until <= now:
                self._capacity.rest(name, 0)
                self._why_resting = ""

    def _demand(self) -> tuple[Bundle, ...]:
        """All that runs or waits, while something waits: the autoscaler is told a total."""
        counts = Counter(self._board.backlog.counts)
        for job in self._jobs.values():
            counts.update(job.plan.sought)
        if counts:
            counts.update(task.needs for task in self._board.running.values())
        return bundles_for(counts)

    def _open(self, job_id: str, round: int) -> _OpenJob:
        job, submitter, findings = read_job(self._store, job_id)
        plan = Plan(job_id, job, findings)
        return _OpenJob(Claim(job_id, submitter, job.priority), round, plan)

    def _stir(self, job_ids: Iterable[str]) -> None:
        self._stirred |= dict.fromkeys(job_ids)

    def _publish(self, book: Ledger, *, explain: bool) -> None:
        """Write down which jobs run, and now and then why the others wait."""
        running = {id: c for task in self._board.running.values() for id, c in task.claims.items()}
        for job_id in self._jobs if explain else running:
            job = self._jobs[job_id]
            if job_id in running and not job.has_started:
                job.has_started = True
                book.mark_started(job_id)
            why = "" if job_id in running else self._why_waiting(job, running.values())
            if why != job.waiting:
                job.waiting = why
                book.note_waiting(job_id, why)

    def _why_waiting(self, job: _OpenJob, running: Collection[Claim]) -> str:
        if not self._is_surveyed:
            return self._why_unsurveyed
        if lack := job.plan.lack(self._capacity.nodes) or self._board.lack(job.claim.job_id):
            return f"It waits for a device or a node. {lack}"
        if self._why_resting:
            return f"A node takes no work. {self._why_resting}"
        if any(claim.priority > job.claim.priority for claim in running):
            return "It waits behind jobs of higher priority."
        return (
            "It waits for its turn: the slots that fit it are busy."
            if running
            else self._why_idle()
        )

    def _why_idle(self) -> str:
        rooms = self._capacity.rooms.values()
        if any(room.taken_devices or not room.slots for room in rooms):
            return "It waits for CPUs or GPUs that other users of Ray hold."
        return ""

    def _take_in(self, book: Ledger, event: Event, now: float, instructions: Instructions) -> None:
        match event:
            case Replied() | Returned() if self._health.is_check(event.order_id):
                answer = event.reply.answer if isinstance(event, Replied) else None
                if finding := self._health.check_ended(book, event.order_id, answer, now):
                    instructions.aborts += self._board.device_checked(book, finding)
            case Replied(reply=Reply(answer=Answer(failure=Failure(is_full=True) as failure))):
                if (task := self._board.running.get(event.order_id)) and task.node:
                    log.warning("node rests", extra={"node": task.node, "reason": failure.message})
                    self._capacity.rest(task.node, now + _REST)
                    self._why_resting = failure.message
                self._board.take_back(book, event.order_id)
            case Replied():
                self._board.attempt_ended(book, event)
            case Returned():
                self._board.take_back(book, event.order_id)
            case InputDamaged():
                self._rebuild(book, event, instructions)
            case NodeJoined(node):
                book.devices.record_node(node)
                log.info("node joined", extra={"node": node.name, "unusable": node.unusable})
                if not node.unusable:
                    self._capacity.join(node)
                    self._health.node_joined(node)
                    self._health.refresh(book)
                    self._stir(self._jobs)
            case NodeLeft(name, reason):
                self._board.node_left(book, name, reason)
                book.devices.record_departure(name, reason)
                log.warning("node left", extra={"node": name, "reason": reason})
            case Offered(name, slots, taken_devices):
                self._capacity.offer(name, slots, taken_devices)
            case Surveyed(is_whole):
                self._is_surveyed = is_whole
                self._stir(self._jobs)
            case Unreachable(reason):
                if reason != self._why_unsurveyed:
                    log.warning("the cluster is away", extra={"reason": reason})
                self._why_unsurveyed = reason

    def _rebuild(self, book: Ledger, event: InputDamaged, instructions: Instructions) -> None:
        """Plan a job again without the work that made a damaged artifact, so it is made anew."""
        task = self._board.running.get(event.order_id)
        job_ids = [
            id for id in (task.claims if task else ()) if book.unlink_makers(id, event.digest)
        ]
        if not job_ids:  # It was an upload, which only its submitter can replace.
            message = (
                f"A file of this job was damaged in the store ({event.digest}). Submit it again."
            )
            self._board.fail(book, event.order_id, Failure(outcome=Outcome.LOST, message=message))
        self._board.interrupt(book, event.order_id)
        for job_id in job_ids:
            instructions.aborts += self._drop(book, job_id)

    def _advance(self, book: Ledger, job_id: str, now: float, instructions: Instructions) -> bool:
        """Whether that took a whole slice, which is enough planning for one pass."""
        job = self._jobs[job_id]
        del self._stirred[job_id]
        try:
            advance = job.plan.advance(self._capacity.nodes if self._is_surveyed else None, now)
        except Exception as error:  # Or one bad job would stop the queue for everyone, for ever.
            log.exception("planning failed", extra={"job": job_id})
            book.fail_job(
                job_id, f"ireefleet could not plan this job: {error!r}. Please report that."
            )
            instructions.aborts += self._drop(book, job_id)
            return False
        book.add_findings(job_id, advance.findings)
        if advance.verdicts or job.plan.is_finished:
            book.add_results(job_id, job.round, advance.verdicts, is_last=job.plan.is_finished)
        if advance.tasks:
            self._board.request(book, job.claim, advance.tasks)
        elif job.plan.is_finished:
            log.info("job finished", extra={"job": job_id, "submitter": job.claim.submitter})
            self._drop(book, job_id)
            return False
        if advance.was_cut_short:
            self._stir([job_id])
        return advance.was_cut_short

    def _drop(self, book: Ledger, job_id: str) -> list[str]:
        del self._jobs[job_id]
        self._stirred.pop(job_id, None)
        return self._board.withdraw(book, job_id)

    def _task_finished(self, job_id: str, key: str, done: Done[Answer]) -> None:
        self._jobs[job_id].plan.task_finished(key, done)
        self._stir([job_id])
