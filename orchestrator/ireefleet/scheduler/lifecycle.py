"""A task's life: the moves that it may make, and whether a failed attempt gets another."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from ireefleet_jobs.devices import Site
from ireefleet_jobs.job import JobLimits
from ireefleet_jobs.outcomes import Failure, Outcome
from ireefleet_jobs.tasks import Answer, TaskSpec

MOST_LOSSES = 5


class TaskState(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    DONE = "done"
    CANCELLED = "cancelled"


_MOVES = {
    TaskState.WAITING: {TaskState.RUNNING, TaskState.DONE, TaskState.CANCELLED},
    TaskState.RUNNING: {TaskState.WAITING, TaskState.DONE, TaskState.CANCELLED},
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
    site: Site | None = None
    granted: JobLimits | None = None
    """The limits of the latest attempt."""
    history: list[TaskState] = field(default_factory=lambda: [TaskState.WAITING])

    @property
    def state(self) -> TaskState:
        return self.history[-1]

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


def after_attempt(
    failure: Failure | None, earlier: Sequence[str], *, was_fresh: bool, limits_grew: bool
) -> Next:
    """The whole retry policy. The program's own faults are results; the fleet's are retried."""
    match failure:
        case Failure(from_outside=True) if earlier.count(Outcome.LOST) + 1 < MOST_LOSSES:
            return Next.RETRY
        case Failure(outcome=Outcome.TIMEOUT | Outcome.OUT_OF_MEMORY) if limits_grew:
            return Next.RETRY  # A job with wider limits joined while it ran.
        case Failure(in_used_child=True, from_outside=False) if not was_fresh:
            return Next.RETRY_FRESH
        case _:
            return Next.FINISH


def outcome_of(failure: Failure | None) -> str:
    """What an attempt's row says."""
    if failure is None:
        return "done"
    return (Outcome.LOST if failure.from_outside else failure.outcome).value


def final_answer(task: Task, answer: Answer) -> Answer:
    """The answer, with what its earlier attempts add to it."""
    if task.first_failure and not answer.failure:
        warning = (
            f"Flaky: it gave {task.first_failure.outcome} in a process that had run other work, "
            "then passed in a fresh one. `ireefleet logs` shows both attempts."
        )
        return answer.replace(warnings=(*answer.warnings, warning))
    if answer.failure and answer.failure.from_outside:
        message = f"{answer.failure.message} It was tried {MOST_LOSSES} times."
        return answer.replace(failure=answer.failure.replace(message=message))
    return answer
