"""The window of a job: the part of it that is planned at one time.

A job may have 250,000 cases, and a flow in progress takes kilobytes. So flows are started only
while few enough are in progress. That is counted apart for each *queue* of like work, such
as one target's, so that work which waits for a busy device holds back no other.
"""

from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ireefleet_jobs.planning.flow import Flow

SMALLEST_WINDOW, LARGEST_WINDOW = 32, 2048


class WindowSize(NamedTuple):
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
    """Its flows that wait for a task or a site, or can go on, and the sources that they forked.

    One that waits for other flows does not count, since those may be yet to start.
    """


class Window:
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

    def has_room(self, size: WindowSize) -> bool:
        return any(self._is_due(queue, size) for queue in self._with_sources)

    def start_next(self, size: WindowSize) -> tuple[NewFlow, FlowQueue] | None:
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

    def _next_queue(self, size: WindowSize) -> FlowQueue | None:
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

    def _is_due(self, queue: FlowQueue, size: WindowSize) -> bool:
        """Only once it is half empty, so that tasks reach the store in batches."""
        return queue.in_progress <= size.running + self._share(size) // 2

    def _share(self, size: WindowSize) -> int:
        return max(SMALLEST_WINDOW, size.waiting // max(1, self._first_queues))
