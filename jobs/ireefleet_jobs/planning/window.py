"""The window of a job: the part of it that is planned at one time.

A job may have 250,000 cases, and a flow in progress takes kilobytes. So flows are started only
while few enough are in progress. That is counted apart for each *queue* of like work, such
as one target's, so that work which waits for a busy device holds back no other.
"""

import zlib
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby, islice
from typing import Any, Generic, NamedTuple, TypeVar

from pydantic import TypeAdapter

from ireefleet_jobs.planning.flow import Flow
from ireefleet_jobs.resolve.job import Job, JobCase, JobProgram

SMALLEST_WINDOW, LARGEST_WINDOW = 32, 2048
V = TypeVar("V", JobCase, JobProgram)

_PAGE = 32


class FlowLimit(NamedTuple):
    waiting: int = LARGEST_WINDOW
    """How many of the job's flows may wait, in all of its queues together."""
    running: int = 0
    """How many of its tasks run. Those come on top, so that any fleet can be kept full."""


class NewFlow(NamedTuple):
    flow: Flow[None]
    group: int
    """Its program, or the one that this is compared with. Flows of one group share barriers."""
    cases: int = 1


@dataclass(eq=False)
class FlowSource:
    flows: Iterator[NewFlow]
    cases: int
    """Those that its remaining flows stand for."""
    forked_in: "FlowQueue | None" = None


@dataclass(eq=False)
class FlowQueue:
    key: Hashable
    is_forked: bool = False
    sources: deque[FlowSource] = field(default_factory=deque)
    in_progress: int = 0
    """Its flows that wait for a task or a device, or can go on, and the sources that they forked.

    One that waits for other flows does not count, since those may be yet to start.
    """


class UnstartedFlows:
    def __init__(self) -> None:
        self.unplanned = 0
        """The cases whose flows have not been started."""
        self._queues: dict[Hashable, FlowQueue] = {}
        self._first_queues = 0
        self._with_sources: dict[FlowQueue, None] = {}
        self._filling = deque[FlowQueue]()

    def add_queue(self, key: Hashable, source: FlowSource) -> None:
        self._first_queues += 1
        self._add(FlowQueue(key), source)

    def add_fork(self, parent: FlowQueue, key: Hashable, source: FlowSource) -> None:
        queue = self._queues.setdefault(
            (parent.key, key), FlowQueue((parent.key, key), is_forked=True)
        )
        source.forked_in = parent
        parent.in_progress += 1
        self._add(queue, source)

    def has_room(self, size: FlowLimit) -> bool:
        return any(self._is_due(queue, size) for queue in self._with_sources)

    def start_next(self, size: FlowLimit) -> tuple[NewFlow, FlowQueue] | None:
        """The queues take turns, which keeps a program's targets close enough to share work."""
        if not (queue := self._next_queue(size)):
            return None
        source = queue.sources[0]
        new = next(source.flows)
        queue.in_progress += 1
        source.cases -= new.cases
        self.unplanned -= new.cases
        if not source.cases:
            self._end_source(queue)
        return new, queue

    def _add(self, queue: FlowQueue, source: FlowSource) -> None:
        queue.sources.append(source)
        self._with_sources[queue] = None
        self.unplanned += source.cases

    def _end_source(self, queue: FlowQueue) -> None:
        if parent := queue.sources.popleft().forked_in:
            parent.in_progress -= 1
        if not queue.sources:
            del self._with_sources[queue]

    def _next_queue(self, size: FlowLimit) -> FlowQueue | None:
        while True:
            if not self._filling:
                due = (queue for queue in self._with_sources if self._is_due(queue, size))
                self._filling.extend(sorted(due, key=lambda queue: not queue.is_forked))
            if not self._filling:
                return None
            queue = self._filling.popleft()
            if queue.sources and queue.in_progress < size.running + self._share(size):
                self._filling.append(queue)
                return queue

    def _is_due(self, queue: FlowQueue, size: FlowLimit) -> bool:
        """Say whether a queue is half empty. Filling it only then sends tasks in batches."""
        return queue.in_progress <= size.running + self._share(size) // 2

    def _share(self, size: FlowLimit) -> int:
        return max(SMALLEST_WINDOW, size.waiting // max(1, self._first_queues))


class PackedValues(Generic[V]):
    """Compressed values, in place of a tuple that is only counted and read in order."""

    def __init__(self, kind: type[V]) -> None:
        self._adapter = _list_adapter(kind)
        self._pages: list[bytes | list[V]] = []
        self._length = 0

    def add(self, values: Iterable[V], *, compressed: bool = True) -> None:
        rest = iter(values)
        while page := list(islice(rest, _PAGE)):
            self._length += len(page)
            self._pages.append(
                zlib.compress(self._adapter.dump_json(page), 1) if compressed else page
            )

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[V]:
        for page in self._pages:
            if isinstance(page, bytes):
                yield from self._adapter.validate_json(zlib.decompress(page))
            else:
                yield from page


def packed(job: Job) -> Job:
    """Compress a job's programs and cases for planning. It can then not be written as JSON."""
    programs = PackedValues(JobProgram)
    for has_many_cases, alike in groupby(job.programs, lambda each: len(each.cases) > _PAGE):
        if has_many_cases:
            programs.add(map(_with_cases_packed, alike), compressed=False)
        else:
            programs.add(alike)
    return job.replace(programs=programs)


def _with_cases_packed(program: JobProgram) -> JobProgram:
    cases = PackedValues(JobCase)
    cases.add(program.cases)
    return program.replace(cases=cases)


@cache
def _list_adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(list[kind])
