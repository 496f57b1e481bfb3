"""One pass of the scheduler: events in, one transaction, orders out."""

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from ireefleet.cluster.events import Event, InputDamaged, NodeJoined, NodeLeft, Replied, Surveyed
from ireefleet.scheduler.board import Board
from ireefleet.scheduler.lifecycle import Claim
from ireefleet.store import Store
from ireefleet.store.ledger import Ledger, ledger, open_jobs, read_job
from ireefleet_jobs.outcomes import Failure, Outcome
from ireefleet_jobs.planning.plan import Plan
from ireefleet_jobs.tasks import Answer, Done, Order

log = logging.getLogger(__name__)

_HEARTBEAT = 1.0
_ADVANCES_PER_PASS = 50


@dataclass
class Instructions:
    """What the cluster is to do, now that the store has it in writing."""

    orders: list[tuple[str, Order]] = field(default_factory=list)
    aborts: list[str] = field(default_factory=list)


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
        self._board = Board(term, self._task_finished)
        self._jobs: dict[str, _OpenJob] = {}
        self._stirred: dict[str, None] = {}
        """The jobs whose plans may go further, in order."""
        self._is_surveyed = False
        self._last_heartbeat = float("-inf")
        with ledger(store, term) as book:
            book.take_over()

    @property
    def has_jobs(self) -> bool:
        return bool(self._jobs)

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
                self._take_in(book, event, instructions)
            if is_due:  # Waiting for a device ends by the clock.
                self._stir(id for id, job in self._jobs.items() if job.plan.is_searching)
                if self._is_surveyed:
                    self._board.expire_unplaceable(book, now)
                self._last_heartbeat = now
            for _ in range(_ADVANCES_PER_PASS):
                if self._stirred and self._advance(
                    book, next(iter(self._stirred)), now, instructions
                ):
                    break
            if not draining:
                instructions.orders = self._board.start_attempts(book)
            self._publish(book, explain=is_due)
        return instructions

    def _open(self, job_id: str, round: int) -> _OpenJob:
        job, submitter = read_job(self._store, job_id)
        return _OpenJob(Claim(job_id, submitter, job.priority), round, Plan(job_id, job))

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
            return "The nodes are starting."
        if lack := job.plan.lack(self._board.capacity.nodes) or self._board.lack(job.claim.job_id):
            return f"It waits for a device or a node. {lack}"
        if any(claim.priority > job.claim.priority for claim in running):
            return "It waits behind jobs of higher priority."
        return "It waits for its turn: the slots that fit it are busy." if running else ""

    def _take_in(self, book: Ledger, event: Event, instructions: Instructions) -> None:
        match event:
            case Replied():
                self._board.attempt_ended(book, event)
            case NodeJoined(node):
                self._board.capacity.join(node)
                book.record_node(node)
                log.info("node joined", extra={"node": node.name})
                self._stir(self._jobs)
            case NodeLeft(name, reason):
                self._board.node_left(book, name, reason)
                book.record_departure(name)
                log.warning("node left", extra={"node": name, "reason": reason})
                self._is_surveyed = False
            case Surveyed():
                self._is_surveyed = True
                self._stir(self._jobs)
            case InputDamaged():
                self._rebuild(book, event, instructions)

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
            advance = job.plan.advance(
                self._board.capacity.nodes if self._is_surveyed else None, now
            )
        except Exception as error:  # Or one bad job would stop the queue for everyone, for ever.
            log.exception("planning failed", extra={"job": job_id})
            book.fail_job(
                job_id, f"ireefleet could not plan this job: {error!r}. Please report that."
            )
            instructions.aborts += self._drop(book, job_id)
            return False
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
