"""A job's programs on its targets, as the first queues of its window."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ireefleet_jobs.planning.packed import packed
from ireefleet_jobs.planning.start import plan_pair
from ireefleet_jobs.planning.window import FlowSource, NewFlow
from ireefleet_jobs.resolve.job import Job, JobProgram


class QueueKey(NamedTuple):
    """All that may make one program's first tasks wait while another's could run."""

    target: int
    priority: int
    frontend: str


@dataclass
class _Members:
    programs: "array[int]" = field(default_factory=lambda: array("i"))
    cases: int = 0


def flows_in_groups(job: Job) -> list[int]:
    """How many flows each group starts with."""
    counts = [0] * len(job.programs)
    for index, program in enumerate(job.programs):
        counts[_group_of(job, index, program)] += len(job.target_indices(program))
    return counts


def first_queues(job: Job, window: int) -> dict[QueueKey, FlowSource]:
    queues: dict[QueueKey, _Members] = {}
    for index, program in enumerate(job.programs):
        priority = program.settings.get("priority", job.priority)
        for target in job.target_indices(program):
            members = queues.setdefault(
                QueueKey(target, priority, program.model.frontend), _Members()
            )
            members.programs.append(index)
            members.cases += _cases_in(program)
    if sum(map(_cases_in, job.programs)) > window:
        job = packed(job)
    return {
        key: FlowSource(_flows(job, key.target, members.programs), members.cases)
        for key, members in queues.items()
    }


def _flows(job: Job, target: int, indices: Sequence[int]) -> Iterator[NewFlow]:
    programs = enumerate(job.programs)
    for wanted in indices:
        program = next(each for index, each in programs if index == wanted)
        flow = plan_pair(job, (wanted, target), program, job.target_for(program, target))
        yield NewFlow(flow, _group_of(job, wanted, program), _cases_in(program))


def _group_of(job: Job, index: int, program: JobProgram) -> int:
    return job.baselines.programs.get(program.against or "", index)


def _cases_in(program: JobProgram) -> int:
    """Its default cases count as one, since only its import will tell how many there are."""
    return len(program.cases) or 1
