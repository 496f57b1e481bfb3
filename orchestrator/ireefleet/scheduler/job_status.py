"""Write down for users which jobs run, why the others wait, and how much is still unplanned."""

from collections.abc import Collection

from ireefleet.scheduler.capacity import Capacity
from ireefleet.scheduler.lifecycle import TaskClaim
from ireefleet.scheduler.passes import SchedulerPass
from ireefleet.scheduler.planner import OpenJob, Planner
from ireefleet.scheduler.task_table import TaskTable
from ireefleet_jobs.devices.inventory import join_with_and

STARTING = "The nodes are starting."


class JobStatus:
    def __init__(self, planner: Planner, table: TaskTable, capacity: Capacity) -> None:
        self._planner, self._table, self._capacity = planner, table, capacity
        self.are_nodes_probed = False
        self.why_unprobed = STARTING
        self.blocked: dict[str, str] = {}
        """Why orders wait on their nodes, by their ids."""

    @property
    def why_idle(self) -> str:
        return why_fleet_is_idle(self._capacity) if self.are_nodes_probed else self.why_unprobed

    def publish(self, tick: SchedulerPass, *, of_all_jobs: bool) -> None:
        """Store why each job waits. Unless `of_all_jobs`, update only the running jobs."""
        jobs = self._planner.jobs
        running: dict[str, TaskClaim] = {}
        for order_id, task in self._table.running.items():
            if order_id not in self.blocked:
                running.update(task.claims)
        for job_id in list(jobs if of_all_jobs else running):
            job, why = jobs[job_id], ""
            if job_id not in running:
                with self._planner.ending_on_error(tick, [job_id]):
                    why = self._why_waiting(job, running.values())
            elif not job.has_started:
                job.has_started = True
                tick.transaction.mark_started(job_id)
            if why != job.waiting:
                job.waiting = why
                tick.transaction.note_waiting(job_id, why)
        if of_all_jobs:
            self._publish_unplanned(tick)

    def _publish_unplanned(self, tick: SchedulerPass) -> None:
        changed = {}
        for job_id, job in self._planner.jobs.items():
            if job.unplanned != job.plan.unstarted.unplanned:
                changed[job_id] = job.unplanned = job.plan.unstarted.unplanned
        tick.transaction.note_unplanned(changed)

    def _why_waiting(self, job: OpenJob, running: Collection[TaskClaim]) -> str:
        if not self.are_nodes_probed:
            return self.why_unprobed
        if job.children:
            noun = "job" if len(job.children) == 1 else "jobs"
            return f"It waits for its {noun} {join_with_and(list(job.children))}."
        if job.audits and job.waiting:
            return job.waiting
        job_id = job.claim.job_id
        lack = job.plan.searches.lack(self._capacity.nodes) or self._table.lack(job_id)
        blocked: Collection[str] = self._blocked_orders_of(job_id)
        if not (blocked or running):  # Then it is behind other jobs' orders.
            blocked = self.blocked.values()
        unchecked = self._table.awaited_check(job_id)
        return why_job_waits(job.claim, lack, unchecked, blocked, running, self._capacity)

    def _blocked_orders_of(self, job_id: str) -> list[str]:
        tasks = self._table.running
        return [
            why for id, why in self.blocked.items() if id in tasks and job_id in tasks[id].claims
        ]


def why_job_waits(
    claim: TaskClaim,
    lack: str,
    unchecked: str,
    blocked: Collection[str],
    running: Collection[TaskClaim],
    fleet: Capacity,
) -> str:
    """`unchecked` is a device whose check it waits for. `blocked` has the reasons of the orders
    that wait on their nodes, the job's own first."""
    if lack:
        return f"It waits for a device or a node. {lack}"
    if blocked:
        return f"It waits for a device. {next(iter(blocked))}"
    # A GPU that another user of Ray holds is not checked meanwhile, and that is the reason to give.
    nodes = fleet.usage_by_node.values()
    if unchecked and not any(unchecked in node.taken_devices for node in nodes):
        return f"It waits for {unchecked} to pass its check."
    if any(each.priority > claim.priority for each in running):
        return "It waits behind jobs of higher priority."
    if running:
        return "It waits for its turn: the slots that fit it are busy."
    if any(node.taken_devices or not node.slots for node in nodes):
        return "It waits for CPUs or GPUs that other users of Ray hold."
    return ""


def why_fleet_is_idle(fleet: Capacity) -> str:
    """Say why no work can start, if so. A fleet with no node can: its demand may bring one."""
    if fleet.usage_by_node and all(node.trouble for node in fleet.usage_by_node.values()):
        return "Every node is out of service."
    return ""
