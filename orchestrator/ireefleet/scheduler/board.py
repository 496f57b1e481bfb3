"""The open tasks: sharing them between jobs, starting attempts, and taking in their ends."""

import logging
from collections.abc import Callable, Iterable

from ireefleet.cluster.events import Replied
from ireefleet.scheduler.backlog import Backlog
from ireefleet.scheduler.lifecycle import (
    Claim,
    Next,
    Task,
    TaskState,
    after_attempt,
    final_answer,
    outcome_of,
)
from ireefleet.scheduler.placement import Capacity, place
from ireefleet.store.artifacts import Staged
from ireefleet.store.ledger import INTERRUPTED, Ledger
from ireefleet_jobs.devices import Needs
from ireefleet_jobs.errors import UnavailableError
from ireefleet_jobs.matching import explain_lack
from ireefleet_jobs.outcomes import Failure, Outcome
from ireefleet_jobs.tasks import Answer, Done, Order, Reply, TaskSpec

log = logging.getLogger(__name__)

Listener = Callable[[str, str, Done[Answer]], None]
"""Told of each finished task, once for each job that wants it: job id, key, and the task."""


class Board:
    def __init__(self, term: int, listener: Listener) -> None:
        self.capacity = Capacity()
        self.running: dict[str, Task] = {}
        """By order id. A cancelled task stays here, and keeps its slot, until its child is gone."""
        self._term, self._listener = term, listener
        self._backlog = Backlog()
        self._tasks: dict[int, Task] = {}
        self._claimed: dict[str, set[Task]] = {}
        self._unmet_since: dict[Needs, float] = {}

    def request(self, ledger: Ledger, claim: Claim, specs: dict[str, TaskSpec]) -> None:
        """Answer each from the store, join it to equal work in flight, or else queue it."""
        known = ledger.find_tasks(claim.job_id, list(specs))
        new = ledger.add_tasks({key: spec for key, spec in specs.items() if key not in known})
        ledger.link(claim.job_id, new, cached=False)
        ledger.link(
            claim.job_id, {k: t.id for k, t in known.items() if not t.is_linked}, cached=True
        )
        for key, spec in specs.items():
            if key in known and (done := known[key].done):
                self._listener(claim.job_id, key, done)
                continue
            id = new.get(key) or known[key].id
            if id not in self._tasks:
                outcomes = [] if key in new else ledger.past_outcomes(id)
                self._tasks[id] = Task(id, key, spec, spec.limits, outcomes=outcomes)
            task = self._tasks[id]
            if task.limits != spec.limits:
                task.limits = task.limits.widest(spec.limits)
            task.claims[claim.job_id] = claim
            self._claimed.setdefault(claim.job_id, set()).add(task)
            if task.state is TaskState.WAITING:
                self._backlog.add(task)

    def withdraw(self, ledger: Ledger, job_id: str) -> list[str]:
        """Drop a job's claims, and the work that no other job wants. Gives the orders to abort."""
        self._backlog.forget_job(job_id)
        aborts = []
        for task in self._claimed.pop(job_id, ()):
            del task.claims[job_id]
            if task.claims:
                if task.state is TaskState.WAITING:
                    self._backlog.add(task)
                continue
            if task.state is TaskState.RUNNING:
                ledger.end_attempt(task.id, task.attempt, Outcome.CANCELLED.value)
                aborts.append(self._order_id(task))
            self._backlog.discard(task)
            task.move(TaskState.CANCELLED)
            ledger.set_task_state(task.id, task.state.value)
            del self._tasks[task.id]
        return aborts

    def start_attempts(self, ledger: Ledger) -> list[tuple[str, Order]]:
        """The orders to send, by node, once the transaction has committed."""
        orders = []
        for task, site in place(self._backlog, self.capacity):
            task.move(TaskState.RUNNING)
            task.site, task.granted = site, task.limits
            order = Order(
                id=self._order_id(task),
                request=task.spec.request,
                limits=task.limits,
                device_id=site.device.id if site.device else None,
                fresh=task.first_failure is not None,
            )
            ledger.start_attempt(task.id, task.attempt, site.node.name, order.device_id)
            self.running[order.id] = task
            orders.append((site.node.name, order))
        return orders

    def attempt_ended(self, ledger: Ledger, event: Replied) -> None:
        """An answer to an order that is no longer running changes nothing."""
        if (task := self._vacate(event.order_id)) is None:
            return
        failure = event.reply.answer.failure
        if failure and failure.is_outage:
            raise UnavailableError(failure.message)
        step = after_attempt(
            failure,
            task.outcomes,
            was_fresh=task.first_failure is not None,
            limits_grew=task.limits != task.granted,
        )
        self._close_attempt(ledger, task, outcome_of(failure), event.reply)
        if step is Next.FINISH:
            self._finish(ledger, task, final_answer(task, event.reply.answer), event.made)
            return
        if step is Next.RETRY_FRESH:
            task.first_failure = failure
        self._requeue(ledger, task)

    def interrupt(self, ledger: Ledger, order_id: str) -> None:
        """End an attempt at no cost to its task."""
        if task := self._vacate(order_id):
            self._close_attempt(ledger, task, INTERRUPTED)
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
            if task.site and task.site.node.name == name:
                self.fail(ledger, order_id, lost)
        self.capacity.leave(name)

    def expire_unplaceable(self, ledger: Ledger, now: float) -> None:
        """Give up on tasks whose devices have been gone for longer than their jobs allow."""
        unmet = [needs for needs in self._backlog.all_needs() if not self.capacity.sites(needs)]
        self._unmet_since = {needs: self._unmet_since.get(needs, now) for needs in unmet}
        for needs, since in self._unmet_since.items():
            lack = explain_lack(needs, self.capacity.nodes)
            for task in list(self._backlog.with_needs(needs)):
                if now - since >= task.limits.device_timeout:
                    had_one = needs.device_id or Outcome.LOST in task.outcomes
                    outcome = Outcome.LOST if had_one else Outcome.UNPLACEABLE
                    answer = task.spec.request.answer_type(
                        failure=Failure(outcome=outcome, message=lack)
                    )
                    self._backlog.discard(task)
                    self._finish(ledger, task, answer, [])

    def lack(self, job_id: str) -> str:
        """Why one of a job's tasks fits nowhere, if one does not."""
        for needs in self._unmet_since:
            if any(task.spec.needs == needs for task in self._claimed.get(job_id, ())):
                return explain_lack(needs, self.capacity.nodes)
        return ""

    def _order_id(self, task: Task) -> str:
        return f"{self._term}-{task.id}-{task.attempt}"

    def _vacate(self, order_id: str) -> Task | None:
        """Free an order's slot, and give its task if anyone still wants it."""
        if (task := self.running.pop(order_id, None)) is None:
            return None
        assert task.site
        self.capacity.give_back(task.spec.needs, task.site.node)
        return task if task.state is TaskState.RUNNING else None

    @staticmethod
    def _close_attempt(
        ledger: Ledger, task: Task, outcome: str, reply: Reply | None = None
    ) -> None:
        ledger.end_attempt(task.id, task.attempt, outcome, reply)
        fields = {
            "step": task.spec.request.step,
            "task": task.spec.label,
            "jobs": list(task.claims),
        }
        log.info("attempt ended", extra=fields | {"attempt": task.attempt, "outcome": outcome})
        task.outcomes.append(outcome)

    def _requeue(self, ledger: Ledger, task: Task) -> None:
        task.move(TaskState.WAITING)
        ledger.set_task_state(task.id, task.state.value)
        self._backlog.add(task)

    def _finish(self, ledger: Ledger, task: Task, answer: Answer, made: Iterable[Staged]) -> None:
        task.move(TaskState.DONE)
        site = task.site
        done = Done(
            task.id,
            answer,
            site.node.name if site else None,
            site.device.id if site and site.device else None,
        )
        settled = answer.failure is None or answer.failure.repeatable
        ledger.finish_task(done, made, cache=task.spec.request.cacheable and settled)
        del self._tasks[task.id]
        for job_id in task.claims:
            self._claimed[job_id].discard(task)
            self._listener(job_id, task.key, done)
