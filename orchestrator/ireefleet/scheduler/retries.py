"""Whether a failed attempt gets another, and where. It follows the table in `faults.py`."""

import math
from collections.abc import Collection, Sequence
from enum import StrEnum

from ireefleet.scheduler.lifecycle import FailedAttempt, Task
from ireefleet.store.attempts import EndedAttempt
from ireefleet_jobs.base.faults import Failure, Fault, Retry
from ireefleet_jobs.base.outcomes import INTERRUPTED, Outcome
from ireefleet_jobs.devices.inventory import Needs
from ireefleet_jobs.protocol.tasks import Answer, TaskSpec

MOST_LOSSES = 5
"""Of those that count. One counts if the task had its node to itself, in a calm fleet."""
_ALONE_AFTER = 2
"""Losses. One is routine where machines come and go, and not worth emptying a node for."""
_MOST_ATTEMPTS = 100
"""So that nothing goes round for ever, whoever's fault it seems to be."""
_CALM_AFTER = 60.0
_WRONG_ONCE = (
    "Flaky: it was then right in a fresh process. The module may have a race or read memory that "
    "it never wrote, or an earlier module of this job may have damaged the process."
)


class NextAction(StrEnum):
    FINISH = "finish"
    RETRY = "retry"
    RETRY_ELSEWHERE = "retry, on another node if one fits"
    RETRY_FRESH = "retry in a fresh child"
    RETRY_ALONE = "retry with a GPU, or else a node, to itself"
    CHECK_DEVICE = "check its device"


class RecentLosses:
    """Notes when the fleet last lost work that no task can have brought down.

    Until it is calm again, one more loss is no evidence against the task that it struck.
    """

    def __init__(self) -> None:
        self._disturbed_at = -math.inf

    def disturb(self, now: float) -> None:
        self._disturbed_at = now

    def suspect(self, tasks: Collection[Task], now: float) -> None:
        """Something was lost on a node where these tasks ran, and any of them may be the cause."""
        suspects = {task.id for task in tasks}
        for task in tasks:
            task.suspected_with.append(suspects)
        if not suspects:
            self.disturb(now)

    def clear(self, task: Task, now: float) -> None:
        """Clear a task that ran through. Once all suspects are, their loss had another cause."""
        while task.suspected_with:
            suspects = task.suspected_with.pop()
            suspects.discard(task.id)
            if not suspects:
                self.disturb(now)

    def is_calm(self, now: float) -> bool:
        return now - self._disturbed_at > _CALM_AFTER


def after_attempt(task: Task, answer: Answer) -> NextAction:
    """The whole retry policy. The attempt is already among the task's outcomes and losses."""
    if len(task.outcomes) >= _MOST_ATTEMPTS:
        return NextAction.FINISH
    if answer.read_outside and task.was_joined_midway:
        return NextAction.RETRY  # What it read may have been edited before that job came.
    failure = answer.failure
    if failure is None:
        return NextAction.FINISH
    match failure.policy.retry:
        case Retry.FREE:
            return NextAction.RETRY_ELSEWHERE
        case Retry.COUNTED if task.counted_losses < MOST_LOSSES:
            return NextAction.RETRY_ELSEWHERE
        case Retry.ALONE if not task.was_refused_memory:
            return NextAction.RETRY_ALONE
    if failure.code in (Fault.TIME_LIMIT, Fault.MEMORY_LIMIT) and task.limits != task.granted:
        return NextAction.RETRY  # A job with wider limits joined while it ran.
    if failure.in_used_child and not task.first_failure:
        return NextAction.RETRY_FRESH
    if failure.blames_program and task.device_id:  # A faulty device looks just the same.
        return NextAction.CHECK_DEVICE
    return NextAction.FINISH


def needs_of_next_attempt(task: Task) -> Needs:
    needs = task.spec.needs
    if task.first_failure:  # On the same device, or a faulty one would pass for flaky.
        needs = needs.replace(device_id=task.first_failure.device_id)
    if task.was_refused_memory and not needs.alone:  # On a CPU, that is the whole node.
        needs = needs.replace(alone="device")
    if task.outcomes.count(Outcome.LOST) >= _ALONE_AFTER:
        needs = needs.replace(alone="node")
    return needs


def unsettled_failure(spec: TaskSpec, earlier: Sequence[EndedAttempt]) -> FailedAttempt | None:
    """Find a wrong answer or a crash that an earlier scheduler had yet to settle.

    One that was followed by an attempt on another device had been put down to its own device.
    """
    for attempt in reversed(earlier):
        if not attempt.device_id or attempt.device_id != earlier[-1].device_id:
            break
        if attempt.code in (Fault.WRONG_OUTPUT, Fault.CRASH):
            failure = Failure.of(Fault(attempt.code), attempt.message or "")
            return FailedAttempt(failure, spec.request.answer_type(), attempt.device_id)
    return None


def outcome_of(failure: Failure | None) -> str:
    """What an attempt's row says."""
    if failure is None:
        return "done"
    return INTERRUPTED if failure.policy.retry is Retry.FREE else failure.outcome.value


def final_answer(task: Task, answer: Answer) -> Answer:
    """The answer, with what its earlier attempts add to it."""
    answer = answer.replace(warnings=(*answer.warnings, *task.warnings))
    first = task.first_failure
    if first and not answer.failure:
        if first.failure.code is Fault.WRONG_OUTPUT:
            failure = first.failure.followed_by(_WRONG_ONCE)
            return first.answer.replace(failure=failure, warnings=answer.warnings, is_flaky=True)
        warning = (
            f"Flaky: it gave {first.failure.outcome} in a process that had run other work, "
            "then passed in a fresh one. `ireefleet logs` shows both attempts."
        )
        return answer.replace(warnings=(*answer.warnings, warning), is_flaky=True)
    if answer.failure and answer.failure.policy.retry in (Retry.COUNTED, Retry.FREE):
        tries = f"It was tried {len(task.outcomes)} times"
        if task.counted_losses:
            tries += f", {task.counted_losses} of them with a node to itself"
        return answer.replace(failure=answer.failure.followed_by(f"{tries}."))
    return answer
