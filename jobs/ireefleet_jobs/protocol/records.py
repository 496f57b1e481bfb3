"""Finished tasks as the store has them, and as a bundle carries them."""

from dataclasses import dataclass

from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.base.value import Value
from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.protocol.registry import request_type
from ireefleet_jobs.protocol.requests import Request
from ireefleet_jobs.resolve.job import Job


@dataclass(frozen=True)
class TaskRecord:
    """A finished task, as the store has it."""

    request: Request
    answer: Answer


class StoredTaskRecord(Value):
    """A `TaskRecord` as JSON text, in the build's own form."""

    step: Step
    request: str
    answer: str

    def parsed(self) -> TaskRecord:
        kind = request_type(self.step)
        return TaskRecord(
            kind.model_validate_json(self.request),
            kind.answer_type.model_validate_json(self.answer),
        )


class JobRecord(Value):
    """A job with its finished tasks. Only the same build of ireefleet can read the texts."""

    build: str
    job: str
    tasks: list[StoredTaskRecord]

    @property
    def definition(self) -> Job:
        return Job.model_validate_json(self.job)

    @property
    def works(self) -> list[TaskRecord]:
        return [each.parsed() for each in self.tasks]
