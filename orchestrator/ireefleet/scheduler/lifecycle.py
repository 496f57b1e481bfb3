"""A task's life: what the scheduler knows of it, and the moves that it may make."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from ireefleet.scheduler.capacity import SlotBooking
from ireefleet.store.artifacts import StagedArtifact
from ireefleet_jobs.base.faults import Failure
from ireefleet_jobs.base.outcomes import Outcome
from ireefleet_jobs.devices.inventory import Needs
from ireefleet_jobs.protocol.tasks import Answer, TaskSpec
from ireefleet_jobs.resolve.job import JobLimits


class TaskState(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    HELD = "held"
    """It failed on a device, whose check will show whose fault that was."""
    DONE = "done"
    CANCELLED = "cancelled"


_MOVES = {
    TaskState.WAITING: {TaskState.RUNNING, TaskState.DONE, TaskState.CANCELLED},
    TaskState.RUNNING: {TaskState.WAITING, TaskState.HELD, TaskState.DONE, TaskState.CANCELLED},
    TaskState.HELD: {TaskState.WAITING, TaskState.DONE, TaskState.CANCELLED},
    TaskState.DONE: set(),
    TaskState.CANCELLED: set(),
}


@dataclass(frozen=True)
class TaskClaim:
    """A job's interest in a task, which is kept apart from the task since jobs share work."""

    job_id: str
    submitter: str
    priority: int


@dataclass(frozen=True)
class FailedAttempt:
    """An attempt whose failure may stand, whatever the next one shows."""

    failure: Failure
    answer: Answer
    device_id: str
    made: Sequence[StagedArtifact] = ()


@dataclass(eq=False, slots=True)
class Task:
    """An open task: who wants it, and what its attempts have shown so far."""

    id: int
    key: str
    spec: TaskSpec
    limits: JobLimits
    """The widest among the jobs that have claimed it."""
    claims: dict[str, TaskClaim] = field(default_factory=dict)
    outcomes: list[str] = field(default_factory=list)
    """Of the attempts that have ended."""
    counted_losses: int = 0
    """Those of its losses that are held against it."""
    suspected_with: list[set[int]] = field(default_factory=list)
    """For each loss on a node where it ran: the tasks from there that have yet to run through."""
    was_refused_memory: bool = False
    was_joined_midway: bool = False
    """A job claimed it after its latest attempt had started."""
    first_failure: FailedAttempt | None = None
    """Seen in a used child, and now to be tried in a fresh one on the same device."""
    narrowed: Needs | None = None
    """What its earlier attempts add to its needs. It may change only out of the backlog."""
    warnings: list[str] = field(default_factory=list)
    booking: SlotBooking | None = None
    runs_for: str = ""
    """The job whose turn the latest attempt took."""
    granted: JobLimits | None = None
    """The limits of the latest attempt."""
    created_at: float = 0
    started_at: float = 0
    history: list[TaskState] = field(default_factory=lambda: [TaskState.WAITING])

    @property
    def state(self) -> TaskState:
        return self.history[-1]

    @property
    def most_urgent_claim(self) -> TaskClaim:
        return max(self.claims.values(), key=lambda claim: claim.priority)

    @property
    def needs(self) -> Needs:
        return self.narrowed or self.spec.needs

    @property
    def node(self) -> str | None:
        """Give the node of its latest attempt."""
        return self.booking.placement.node.name if self.booking else None

    @property
    def device_id(self) -> str | None:
        device = self.booking and self.booking.placement.device
        return device.id if device else None

    @property
    def memory(self) -> int:
        """What to set aside for it. A node that runs out of memory shows as a loss."""
        guess: int = self.spec.memory * 4 ** self.outcomes.count(Outcome.LOST)
        return min(guess, self.limits.memory)

    @property
    def attempt(self) -> int:
        """The number of the attempt that is running, or else of the next."""
        return len(self.outcomes) + 1

    def move(self, state: TaskState) -> None:
        if state not in _MOVES[self.state]:
            raise RuntimeError(f"task {self.id} cannot be {state} after {' → '.join(self.history)}")
        self.history.append(state)
