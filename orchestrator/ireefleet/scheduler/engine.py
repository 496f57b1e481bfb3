"""One pass of the scheduler: events in, one transaction, orders out."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from ireefleet.cluster.events import Event, InputDamaged, NodeJoined, NodeLeft, Replied, Surveyed
from ireefleet.scheduler.board import Board
from ireefleet.scheduler.lifecycle import Claim
from ireefleet.store import Store
from ireefleet.store.ledger import Ledger, ledger, open_job_ids
from ireefleet_jobs.outcomes import Failure, Outcome
from ireefleet_jobs.planning.plan import Plan
from ireefleet_jobs.tasks import Answer, Done, Order

log = logging.getLogger(__name__)

_HEARTBEAT = 1.0


@dataclass
class Instructions:
    """What the cluster is to do, now that the store has it in writing."""

    orders: list[tuple[str, Order]] = field(default_factory=list)
    aborts: list[str] = field(default_factory=list)


class Engine:
    """Holds nothing that the store does not: after any failure, drop it and make another."""

    def __init__(self, store: Store, term: int) -> None:
        self._store, self._term = store, term
        self._board = Board(term, self._task_finished)
        self._plans: dict[str, tuple[Claim, Plan]] = {}
        self._stirred: set[str] = set()
        self._is_surveyed = False
        self._last_write = float("-inf")
        with ledger(store, term) as book:
            book.take_over()

    @property
    def has_jobs(self) -> bool:
        return bool(self._plans)

    @property
    def has_running_tasks(self) -> bool:
        return any(task.claims for task in self._board.running.values())

    def step(self, events: Sequence[Event], now: float, *, draining: bool = False) -> Instructions:
        """`draining` takes in what ends but starts nothing."""
        instructions = Instructions()
        job_ids = open_job_ids(self._store)
        is_due = now - self._last_write >= _HEARTBEAT
        if not (events or is_due or self._plans.keys() != set(job_ids)):
            return instructions
        with ledger(self._store, self._term) as book:
            for job_id in self._plans.keys() - set(job_ids):
                instructions.aborts += self._drop(book, job_id)
            for event in events:
                self._take_in(book, event, instructions)
            for job_id in job_ids:
                if job_id not in self._plans:
                    job, submitter = book.read_job(job_id)
                    self._plans[job_id] = Claim(job_id, submitter, job.priority), Plan(job_id, job)
                    self._stirred.add(job_id)
            if is_due:  # Waiting for a device ends by the clock.
                self._stirred |= {id for id, (_, plan) in self._plans.items() if plan.is_searching}
                if self._is_surveyed:
                    self._board.expire_unplaceable(book, now)
                self._last_write = now
            while self._stirred:
                self._advance(book, self._stirred.pop(), now, instructions)
            if not draining:
                instructions.orders = self._board.start_attempts(book)
        return instructions

    def _take_in(self, book: Ledger, event: Event, instructions: Instructions) -> None:
        match event:
            case Replied():
                self._board.attempt_ended(book, event)
            case NodeJoined(node):
                self._board.capacity.join(node)
                book.record_node(node)
                self._stirred |= self._plans.keys()
            case NodeLeft(name, reason):
                self._board.node_left(book, name, reason)
                self._is_surveyed = False
            case Surveyed():
                self._is_surveyed = True
                self._stirred |= self._plans.keys()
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

    def _advance(self, book: Ledger, job_id: str, now: float, instructions: Instructions) -> None:
        claim, plan = self._plans[job_id]
        try:
            advance = plan.advance(self._board.capacity.nodes if self._is_surveyed else None, now)
        except Exception as error:  # Or one bad job would stop the queue for everyone, for ever.
            log.exception("planning job %s failed", job_id)
            book.fail_job(
                job_id, f"ireefleet could not plan this job: {error!r}. Please report that."
            )
            instructions.aborts += self._drop(book, job_id)
            return
        book.add_results(job_id, advance.verdicts, is_last=plan.is_finished)
        if plan.is_finished:
            self._drop(book, job_id)
        elif advance.tasks:
            self._board.request(book, claim, advance.tasks)

    def _drop(self, book: Ledger, job_id: str) -> list[str]:
        del self._plans[job_id]
        self._stirred.discard(job_id)
        return self._board.withdraw(book, job_id)

    def _task_finished(self, job_id: str, key: str, done: Done[Answer]) -> None:
        self._plans[job_id][1].task_finished(key, done)
        self._stirred.add(job_id)
