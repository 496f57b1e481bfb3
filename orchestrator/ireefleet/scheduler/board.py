"""The open tasks: sharing them between jobs, starting attempts, and taking in their ends."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace

from ireefleet.cluster.events import Replied
from ireefleet.scheduler.backlog import Backlog
from ireefleet.scheduler.capacity import Capacity
from ireefleet.scheduler.health import Finding, Health
from ireefleet.scheduler.lifecycle import (
    Claim,
    Next,
    Task,
    TaskState,
    after_attempt,
    final_answer,
    outcome_of,
)
from ireefleet.scheduler.placement import place
from ireefleet.store.artifacts import Staged
from ireefleet.store.ledger import INTERRUPTED, Ledger
from ireefleet_jobs.answers import Answer
from ireefleet_jobs.devices import Needs
from ireefleet_jobs.errors import UnavailableError
from ireefleet_jobs.matching import explain_lack
from ireefleet_jobs.orders import Order, Reply
from ireefleet_jobs.outcomes import Failure, Outcome
from ireefleet_jobs.tasks import Done, TaskSpec

log = logging.getLogger(__name__)

Listener = Callable[[str, str, Done[Answer]], None]
"""Told of each finished task, once for each job that wants it: job id, key, and the task."""


class Board:
    def __init__(self, term: int, capacity: Capacity, health: Health, listener: Listener) -> None:
        self._capacity, self._health = capacity, health
        self.running: dict[str, Task] = {}
        """By order id. A cancelled task stays here, and keeps its slot, until its child is gone."""
        self._term, self._listener = term, listener
        self.backlog = Backlog()
        self._tasks: dict[int, Task] = {}
        self._claimed: dict[str, set[Task]] = {}
        self._held: dict[int, Replied] = {}
        self._out_last_time: set[str] = set()
        self._unmet_since: dict[Needs, float] = {}

    def request(self, ledger: Ledger, claim: Claim, specs: dict[str, TaskSpec]) -> None:
        """Answer each from the store, join it to equal work in flight, or else queue it."""
        known = ledger.find_tasks(claim.job_id, list(specs))
        new = ledger.add_tasks({key: spec for key, spec in specs.items() if key not in known})
        ledger.link(claim.job_id, new, cached=False)
        ledger.link(
            claim.job_id, {k: t.id for k, t in known.items() if not t.is_linked}, cached=True
        )
        past = ledger.past_outcomes(each.id for each in known.values() if not each.done)
        for key, spec in specs.items():
            if key in known and (done := known[key].done):
                self._listener(claim.job_id, key, done)
                continue
            id = new.get(key) or known[key].id
            if id not in self._tasks:
                self._tasks[id] = Task(id, key, spec, spec.limits, outcomes=past.get(id, []))
            task = self._tasks[id]
            if task.limits != spec.limits:
                task.limits = task.limits.widest(spec.limits)
            task.claims[claim.job_id] = claim
            self._claimed.setdefault(claim.job_id, set()).add(task)
            if task.state is TaskState.WAITING:
                self.backlog.add(task)

    def withdraw(self, ledger: Ledger, job_id: str) -> list[str]:
        """Drop a job's claims, and the work that no other job wants. Gives the orders to abort."""
        self.backlog.forget_job(job_id)
        aborts = []
        for task in self._claimed.pop(job_id, ()):
            del task.claims[job_id]
            if task.claims:
                if task.state is TaskState.WAITING:
                    self.backlog.add(task)
                continue
            if task.state is TaskState.RUNNING:
                ledger.attempts.end(task.id, task.attempt, Outcome.CANCELLED.value)
                aborts.append(self._order_id(task))
            self.backlog.discard(task)
            self._held.pop(task.id, None)
            task.move(TaskState.CANCELLED)
            ledger.attempts.move_task(task.id, task.state.value)
            del self._tasks[task.id]
        return aborts

    def start_attempts(self, ledger: Ledger) -> list[tuple[str, Order]]:
        """The orders to send, by node, once the transaction has committed."""
        orders = []
        for task, booking in place(self.backlog, self._capacity):
            task.move(TaskState.RUNNING)
            task.booking, task.granted, site = booking, task.limits, booking.site
            order = Order(
                id=self._order_id(task),
                request=task.spec.request,
                limits=task.limits,
                device_id=site.device.id if site.device else None,
                fresh=task.first_failure is not None,
                alone=task.needs.alone,
            )
            ledger.attempts.start(task.id, task.attempt, site.node.name, order.device_id)
            self.running[order.id] = task
            orders.append((site.node.name, order))
        return orders

    def attempt_ended(self, ledger: Ledger, event: Replied) -> None:
        """An answer to an order that is no longer running changes nothing."""
        if (task := self._vacate(event.order_id)) is None:
            return
        if span := event.reply.span:
            self._capacity.pace.record(task.spec.request.step, task.needs, span[1] - span[0])
        failure = event.reply.answer.failure
        if failure and failure.is_outage:
            raise UnavailableError(failure.message)
        step = after_attempt(
            failure,
            task.outcomes,
            was_fresh=task.first_failure is not None,
            limits_grew=task.limits != task.granted,
            on_device=task.device_id is not None,
        )
        self._close_attempt(ledger, task, outcome_of(failure), event.reply)
        match step:
            case Next.FINISH:
                self._finish(ledger, task, final_answer(task, event.reply.answer), event.made)
            case Next.CHECK_DEVICE:
                task.move(TaskState.HELD)
                self._held[task.id] = event
                self._health.suspect(task.device_id or "", task.id)
            case Next.RETRY_FRESH:  # On the same device, or a faulty one would pass for flaky.
                task.first_failure = failure
                task.narrowed = task.spec.needs.replace(device_id=task.device_id or "")
                self._requeue(ledger, task)
            case Next.RETRY:
                self._requeue(ledger, task)

    def device_checked(self, ledger: Ledger, finding: Finding) -> list[str]:
        """Failures on a sound device stand; all work leaves a faulty one. Gives the aborts."""
        for task_id in finding.witnesses:
            if event := self._held.pop(task_id, None):
                task = self._tasks[task_id]
                if finding.fault:
                    task.warnings.append(
                        f"It first gave {task.outcomes[-1]} on {finding.device_id}, which is now "
                        f"in quarantine. {finding.fault}"
                    )
                    self._start_over(ledger, task)
                else:
                    self._finish(ledger, task, final_answer(task, event.reply.answer), event.made)
        running = self.running.items() if finding.fault else ()
        aborts = [id for id, task in running if task.device_id == finding.device_id]
        for order_id in aborts:
            self.interrupt(ledger, order_id)
        return aborts

    def interrupt(self, ledger: Ledger, order_id: str) -> None:
        """End an attempt at no cost to its task."""
        if task := self._vacate(order_id):
            self._close_attempt(ledger, task, INTERRUPTED)
            self._requeue(ledger, task)

    def take_back(self, ledger: Ledger, order_id: str) -> None:
        """An order that its node never got to was no attempt."""
        if task := self._vacate(order_id):
            ledger.attempts.forget(task.id, task.attempt)
            self._requeue(ledger, task)

    def fail(self, ledger: Ledger, order_id: str, failure: Failure) -> None:
        """End an attempt that no node will answer for."""
        if task := self.running.get(order_id):
            reply = Reply(answer=task.spec.request.answer_type(failure=failure))
            self.attempt_ended(ledger, Replied(order_id, reply, []))

    def node_left(self, ledger: Ledger, name: str, reason: str) -> None:
        message = f"Node {name} was lost under it: {reason}. Check that node."
        lost = Failure(outcome=Outcome.LOST, message=message, from_outside=True)
        for order_id, task in list(self.running.items()):
            if task.node == name:
                self.fail(ledger, order_id, lost)
        for task_id in self._health.node_left(name):
            if self._held.pop(task_id, None):
                self._start_over(ledger, self._tasks[task_id])
        self._capacity.leave(name)

    def rebook_slow_tasks(self) -> None:
        """Called each second. What was taken for quick, and is out since the last call, is not."""
        for order_id in self._out_last_time & self.running.keys():
            task = self.running[order_id]
            if task.booking and task.booking.slots < 1:
                self._capacity.give_back(task.booking)
                task.booking = replace(task.booking, slots=1, memory=task.memory)
                self._capacity.book(task.booking)
        self._out_last_time = set(self.running)

    def expire_unplaceable(self, ledger: Ledger, now: float) -> None:
        """Give up on tasks whose devices have been gone for longer than their jobs allow."""
        fit, nodes = self._capacity.fit, self._capacity.nodes
        unmet = [needs for needs in self.backlog.all_needs() if not fit(needs).sites]
        self._unmet_since = {needs: self._unmet_since.get(needs, now) for needs in unmet}
        for needs, since in self._unmet_since.items():
            lack = explain_lack(needs, nodes)
            is_final = any(n.out_of_service.get(needs.device_id) == "quarantined" for n in nodes)
            for task in list(self.backlog.with_needs(needs)):
                instead = task.spec.instead
                if task.narrowed:
                    self.backlog.discard(task)
                    task.narrowed = task.first_failure = None
                    self.backlog.add(task)
                elif (
                    is_final
                    or now - since >= task.limits.device_timeout
                    or (instead and fit(instead).sites)
                ):
                    had_one = needs.device_id or task.outcomes
                    outcome = Outcome.LOST if had_one else Outcome.UNPLACEABLE
                    answer = task.spec.request.answer_type(
                        failure=Failure(outcome=outcome, message=lack)
                    )
                    self.backlog.discard(task)
                    self._finish(ledger, task, final_answer(task, answer), [])

    def lack(self, job_id: str) -> str:
        """Why one of a job's tasks fits nowhere, if one does not."""
        for needs in self._unmet_since:
            if any(task.needs == needs for task in self._claimed.get(job_id, ())):
                return explain_lack(needs, self._capacity.nodes)
        return ""

    def _order_id(self, task: Task) -> str:
        return f"{self._term}-{task.id}-{task.attempt}"

    def _vacate(self, order_id: str) -> Task | None:
        """Free an order's slot, and give its task if anyone still wants it."""
        if (task := self.running.pop(order_id, None)) is None:
            return None
        assert task.booking
        self._capacity.give_back(task.booking)
        return task if task.state is TaskState.RUNNING else None

    @staticmethod
    def _close_attempt(
        ledger: Ledger, task: Task, outcome: str, reply: Reply | None = None
    ) -> None:
        ledger.attempts.end(task.id, task.attempt, outcome, reply)
        if outcome != "done":  # The others would be hundreds of lines a second that say nothing.
            fields = {
                "step": task.spec.request.step,
                "task": task.spec.label,
                "jobs": list(task.claims),
            }
            log.info("attempt ended", extra=fields | {"attempt": task.attempt, "outcome": outcome})
        task.outcomes.append(outcome)

    def _start_over(self, ledger: Ledger, task: Task) -> None:
        task.narrowed = task.first_failure = None
        self._requeue(ledger, task)

    def _requeue(self, ledger: Ledger, task: Task) -> None:
        task.move(TaskState.WAITING)
        ledger.attempts.move_task(task.id, task.state.value)
        self.backlog.add(task)

    def _finish(self, ledger: Ledger, task: Task, answer: Answer, made: Iterable[Staged]) -> None:
        task.move(TaskState.DONE)
        done = Done(task.id, answer, task.node, task.device_id or task.needs.device_id or None)
        settled = answer.failure is None or answer.failure.repeatable
        ledger.attempts.finish_task(done, made, cache=task.spec.request.cacheable and settled)
        del self._tasks[task.id]
        for job_id in task.claims:
            self._claimed[job_id].discard(task)
            self._listener(job_id, task.key, done)
