"""The waiting tasks, kept so that finding the next costs the same however many there are."""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import count

from ireefleet.scheduler.lifecycle import Task, TaskClaim
from ireefleet_jobs.devices.inventory import Needs

_Tasks = OrderedDict[int, Task]
_Queue = dict[int, OrderedDict[str, OrderedDict[str, _Tasks]]]
"""The tasks with one set of needs: by priority, then submitter, then job, each taking turns."""


class Backlog:
    def __init__(self) -> None:
        self._queues: dict[Needs, _Queue] = {}
        self._filed_under: dict[int, TaskClaim] = {}
        self.counts = Counter[Needs]()
        self._turns = count(1)
        self._last_turn: dict[tuple[str, str], int] = {}

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, task: Task) -> None:
        """File a task under its most urgent claim. One that is here already is filed anew."""
        claim = task.most_urgent_claim
        if self._filed_under.get(task.id) == claim:
            return
        self.discard(task)
        self._filed_under[task.id] = claim
        self.counts[task.needs] += 1
        submitters = self._queues.setdefault(task.needs, {}).setdefault(
            claim.priority, OrderedDict()
        )
        jobs = submitters.setdefault(claim.submitter, OrderedDict())
        jobs.setdefault(claim.job_id, OrderedDict())[task.id] = task

    def discard(self, task: Task) -> None:
        if (claim := self._filed_under.pop(task.id, None)) is None:
            return
        self.counts[task.needs] -= 1
        queue = self._queues[task.needs]
        submitters = queue[claim.priority]
        jobs = submitters[claim.submitter]
        del jobs[claim.job_id][task.id]
        if not jobs[claim.job_id]:
            del jobs[claim.job_id]
        if not jobs:
            del submitters[claim.submitter]
        if not submitters:
            del queue[claim.priority]
        if not queue:
            del self._queues[task.needs], self.counts[task.needs]

    def serve(self, task: Task) -> None:
        """Take out a task that is to run. Its submitter and its job go to the back."""
        claim = self._filed_under[task.id]
        submitters = self._queues[task.needs][claim.priority]
        submitters.move_to_end(claim.submitter)
        submitters[claim.submitter].move_to_end(claim.job_id)
        turn = next(self._turns)
        self._last_turn["submitter", claim.submitter] = self._last_turn["job", claim.job_id] = turn
        self.discard(task)

    def has_any(self, needs: Needs, claim: TaskClaim) -> bool:
        submitters = self._queues.get(needs, {}).get(claim.priority)
        return bool(submitters and claim.job_id in submitters.get(claim.submitter, ()))

    def forget_job(self, job_id: str) -> None:
        self._last_turn.pop(("job", job_id), None)

    def heads(self) -> list[Task]:
        return [task for needs in self._queues if (task := self.head(needs))]

    def all_needs(self) -> list[Needs]:
        return list(self._queues)

    def head(self, needs: Needs) -> Task | None:
        """The next task among those with these needs."""
        return next(self.with_needs(needs), None)

    def with_needs(self, needs: Needs) -> Iterator[Task]:
        queue = self._queues.get(needs, {})
        for priority in sorted(queue, reverse=True):
            for jobs in queue[priority].values():
                for tasks in jobs.values():
                    yield from tasks.values()

    def order(self, task: Task) -> tuple[int, ...]:
        """Sorts the heads of the queues: priority, then whoever has waited longest for a turn."""
        claim = self._filed_under[task.id]
        return (
            -claim.priority,
            self._last_turn.get(("submitter", claim.submitter), 0),
            self._last_turn.get(("job", claim.job_id), 0),
            task.spec.request.rank,
            task.id,
        )
