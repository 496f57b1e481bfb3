"""Advances the open jobs' plans, and turns what they want into tasks, results and further jobs."""

import logging
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from ireefleet.scheduler.audits import CacheAudit, CacheAudited
from ireefleet.scheduler.open_jobs import JobChanges, OpenJob, window_of_each
from ireefleet.scheduler.passes import SchedulerPass
from ireefleet.scheduler.task_table import TaskTable
from ireefleet.store.database import SupersededError
from ireefleet_jobs.base.errors import UnavailableError
from ireefleet_jobs.devices.inventory import Node
from ireefleet_jobs.planning.plan import PlanProgress
from ireefleet_jobs.planning.window import WindowSize
from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.protocol.tasks import FinishedTask, TaskSpec

log = logging.getLogger(__name__)

_ADVANCES_PER_PASS = 200


class Planner:
    def __init__(self, table: TaskTable) -> None:
        self._table, table.listener = table, self._task_finished
        self.jobs: dict[str, OpenJob] = {}
        self._to_plan = OrderedDict[str, None]()
        """The jobs whose plans may go further, in order."""

    @property
    def has_more_to_plan(self) -> bool:
        return bool(self._to_plan)

    def wake(self, job_ids: Iterable[str]) -> None:
        self._to_plan.update(dict.fromkeys(job_ids))

    def apply(self, this: SchedulerPass, changes: JobChanges) -> None:
        for job_id in changes.ended:
            self.drop(this, job_id)
            this.transaction.cancel_leftovers(job_id, but=self._table.tasks)
        for job_id, error in changes.unreadable.items():
            this.transaction.fail_job(job_id, error)
        self.jobs |= changes.opened
        self.wake(changes.opened)
        for job_id, job in changes.opened.items():
            if job.plan.workflow and (budget := job.plan.workflow.budget):
                job.deadline = this.transaction.deadline_of(job_id, this.now + budget)
                self._end_if_out_of_time(this, job)
        for job_id, report in changes.finished_children:
            job = self.jobs[job_id]
            job.plan.job_finished(job.children.pop(report.job), report)
            self.wake([job_id])

    def drop(self, this: SchedulerPass, job_id: str) -> None:
        """If the store still has it open, the next pass plans it anew."""
        del self.jobs[job_id]
        self._to_plan.pop(job_id, None)
        this.actions.aborts += self._table.withdraw(this.transaction, job_id)

    @contextmanager
    def ending_on_error(self, this: SchedulerPass, job_ids: Sequence[str]) -> Iterator[None]:
        """Or one bad job would stop the queue for everyone, again after every restart."""
        try:
            yield
        except (UnavailableError, SupersededError):
            raise
        except Exception as error:
            if not job_ids:
                raise
            for job_id in job_ids:
                this.transaction.fail_job(job_id, error)
                if job_id in self.jobs:
                    self.drop(this, job_id)

    def plan(
        self, this: SchedulerPass, nodes: Collection[Node] | None, *, may_give_up: bool
    ) -> None:
        """`nodes` is None while the fleet is still being probed."""
        for _ in range(_ADVANCES_PER_PASS):
            if not self._to_plan:
                return
            job_id, _ = self._to_plan.popitem(last=False)
            job, size = self.jobs[job_id], self._window_size(job_id)
            with self.ending_on_error(this, [job_id]):
                progress = job.plan.advance(nodes, this.now, size, may_give_up=may_give_up)
                self._record(this, job, progress)
                if job.plan.is_finished:
                    fields = {"job": job_id, "submitter": job.claim.submitter}
                    log.info("job finished", extra=fields)
                    self.drop(this, job_id)
                elif progress.was_cut_short:  # A whole slice is enough planning for one pass.
                    self.wake([job_id])
                    return

    def wants_refill(self, job_id: str) -> bool:
        """Whether it has unplanned cases and room for them. Then it is planned before any other."""
        window = self.jobs[job_id].plan.window
        if not (window.unplanned and window.has_room(self._window_size(job_id))):
            return False
        self.wake([job_id])
        self._to_plan.move_to_end(job_id, last=False)
        return True

    def audited(self, this: SchedulerPass, event: CacheAudited) -> None:
        job = self.jobs.get(event.audit.job_id)
        if job is None or event.audit not in job.audits:
            return
        if isinstance(event.error, UnavailableError):
            job.audits[event.audit] = f"It waits for its cached work. {event.error}"
            return
        if event.error:
            raise event.error
        del job.audits[event.audit]
        with this.transaction.all_or_nothing():
            self._table.request(this.transaction, job.claim, event.audit.specs)

    def keep_time(self, this: SchedulerPass) -> None:
        """Search for sites again, and repeat the audits that the store was away for."""
        for job in [each for each in self.jobs.values() if each.deadline]:
            self._end_if_out_of_time(this, job)
        for job_id, job in self.jobs.items():
            if job.plan.searches:
                self.wake([job_id])
            for audit, problem in job.audits.items():
                if problem:
                    job.waiting, job.audits[audit] = problem, ""
                    this.transaction.note_waiting(job_id, problem)
                    this.actions.audits.append(audit)

    def _end_if_out_of_time(self, this: SchedulerPass, job: OpenJob) -> None:
        job_id, workflow = job.claim.job_id, job.plan.workflow
        if not (workflow and job.deadline and this.now >= job.deadline):
            return
        with self.ending_on_error(this, [job_id]):
            if last := this.transaction.last_conclusion(job_id):
                this.transaction.conclude(job_id, job.round, workflow.when_out_of_time(last))
                self.drop(this, job_id)

    def _window_size(self, job_id: str) -> WindowSize:
        return WindowSize(window_of_each(len(self.jobs)), self._table.running_by_job[job_id])

    def _record(self, this: SchedulerPass, job: OpenJob, progress: PlanProgress) -> None:
        transaction, job_id = this.transaction, job.claim.job_id
        if progress.verdicts or job.plan.is_finished:
            transaction.add_results(
                job_id, job.round, progress.verdicts, is_last=job.plan.is_finished
            )
        if progress.tasks or progress.findings or progress.notes or progress.provisional:
            with transaction.all_or_nothing():
                transaction.add_findings(job_id, progress.findings)
                transaction.add_notes(job_id, progress.notes)
                transaction.add_provisional(job_id, progress.provisional)
                self._request(this, job, progress.tasks)
        if progress.jobs or progress.conclusion:
            with transaction.all_or_nothing():
                self._record_workflow(this, job, progress)

    @staticmethod
    def _record_workflow(this: SchedulerPass, job: OpenJob, progress: PlanProgress) -> None:
        transaction, job_id = this.transaction, job.claim.job_id
        transaction.mark_started(job_id)
        for key, child in progress.jobs.items():
            if child_id := transaction.add_child(job_id, job.round, key, child):
                job.children[child_id] = key
        if progress.conclusion:
            transaction.conclude(job_id, job.round, progress.conclusion)

    def _request(self, this: SchedulerPass, job: OpenJob, specs: dict[str, TaskSpec]) -> None:
        """Those whose cached answers have artifacts wait until these are seen to be whole."""
        cacheable = [key for key, spec in specs.items() if spec.request.cacheable]
        if made := this.transaction.cached_artifacts(cacheable):
            digests = {digest for each in made.values() for digest in each}
            held_back = {key: specs.pop(key) for key in cacheable if key in made}
            audit = CacheAudit(job.claim.job_id, held_back, digests)
            job.audits[audit] = ""
            this.actions.audits.append(audit)
        if specs:
            self._table.request(this.transaction, job.claim, specs)

    def _task_finished(self, job_id: str, key: str, done: FinishedTask[Answer]) -> None:
        self.jobs[job_id].plan.task_finished(key, done)
        self._to_plan[job_id] = None
