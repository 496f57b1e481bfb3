"""A task's life: the moves that it may make, and whether a failed attempt gets another."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from ireefleet.scheduler.capacity import Booking
from ireefleet_jobs.answers import Answer
from ireefleet_jobs.devices import Needs
from ireefleet_jobs.job import JobLimits
from ireefleet_jobs.outcomes import Failure, Outcome
from ireefleet_jobs.tasks import TaskSpec
from ireefleet_jobs.triage import FLAKY

MOST_LOSSES = 5
_MOST_ATTEMPTS = 50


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
class Claim:
    """A job's interest in a task, which is kept apart from the task since jobs share work."""

    job_id: str
    submitter: str
    priority: int


@dataclass(eq=False)
class Task:
    id: int
    key: str
    spec: TaskSpec
    limits: JobLimits
    """The widest among the jobs that have claimed it."""
    claims: dict[str, Claim] = field(default_factory=dict)
    outcomes: list[str] = field(default_factory=list)
    """Of the attempts that have ended."""
    first_failure: Failure | None = None
    """Seen in a used child, and now to be tried in a fresh one."""
    narrowed: Needs | None = None
    """To the device of that failure. It may change only while the task is out of the backlog."""
    warnings: list[str] = field(default_factory=list)
    booking: Booking | None = None
    granted: JobLimits | None = None
    """The limits of the latest attempt."""
    history: list[TaskState] = field(default_factory=lambda: [TaskState.WAITING])

    @property
    def state(self) -> TaskState:
        return self.history[-1]

    @property
    def needs(self) -> Needs:
        return self.narrowed or self.spec.needs

    @property
    def node(self) -> str | None:
        """Of the latest attempt, as is `device_id`."""
        return self.booking.site.node.name if self.booking else None

    @property
    def device_id(self) -> str | None:
        device = self.booking and self.booking.site.device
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


class Next(StrEnum):
    FINISH = "finish"
    RETRY = "retry"
    RETRY_FRESH = "retry in a fresh child"
    CHECK_DEVICE = "check its device"


def after_attempt(
    failure: Failure | None,
    earlier: Sequence[str],
    *,
    was_fresh: bool,
    limits_grew: bool,
    on_device: bool,
) -> Next:
    """The whole retry policy. The program's own faults are results; the fleet's are retried."""
    match failure:
        case Failure(from_outside=True) if earlier.count(Outcome.LOST) + 1 < MOST_LOSSES:
            return Next.RETRY
        case Failure(outcome=Outcome.TIMEOUT | Outcome.OUT_OF_MEMORY) if limits_grew:
            return Next.RETRY  # A job with wider limits joined while it ran.
        case Failure(in_used_child=True, from_outside=False) if not was_fresh:
            return Next.RETRY_FRESH
        case Failure(from_outside=False) if on_device and len(earlier) < _MOST_ATTEMPTS:
            return Next.CHECK_DEVICE
        case _:
            return Next.FINISH


def outcome_of(failure: Failure | None) -> str:
    """What an attempt's row says."""
    if failure is None:
        return "done"
    return (Outcome.LOST if failure.from_outside else failure.outcome).value


def final_answer(task: Task, answer: Answer) -> Answer:
    """The answer, with what its earlier attempts add to it."""
    answer = answer.replace(warnings=(*answer.warnings, *task.warnings))
    if task.first_failure and not answer.failure:
        warning = (
            f"{FLAKY} it gave {task.first_failure.outcome} in a process that had run other work, "
            "then passed in a fresh one. `ireefleet logs` shows both attempts."
        )
        return answer.replace(warnings=(*answer.warnings, warning))
    if answer.failure and answer.failure.from_outside:
        message = f"{answer.failure.message} It was tried {MOST_LOSSES} times."
        return answer.replace(failure=answer.failure.replace(message=message))
    return answer
