"""The window of a job: the part of it that is planned at one time.

A job may have 250,000 cases, and a flow in progress takes kilobytes. So flows are started only
while few enough are in progress. That is counted apart for each *lane*, a stream of like work such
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
    """How many of the job's flows may wait, in all of its lanes together."""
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
    forked_in: "Lane | None" = None


@dataclass(eq=False)
class Lane:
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
        self._lanes: dict[Hashable, Lane] = {}
        self._first_lanes = 0
        self._with_sources: dict[Lane, None] = {}
        self._filling = deque[Lane]()

    def add_lane(self, key: Hashable, source: FlowSource) -> None:
        self._first_lanes += 1
        self._add(Lane(key), source)

    def add_fork(self, parent: Lane, key: Hashable, source: FlowSource) -> None:
        lane = self._lanes.setdefault((parent.key, key), Lane((parent.key, key), is_forked=True))
        source.forked_in = parent
        parent.in_progress += 1
        self._add(lane, source)

    def has_room(self, size: WindowSize) -> bool:
        return any(self._is_due(lane, size) for lane in self._with_sources)

    def start_next(self, size: WindowSize) -> tuple[NewFlow, Lane] | None:
        """The lanes take turns, which keeps a program's targets close enough to share work."""
        if not (lane := self._next_lane(size)):
            return None
        source = lane.sources[0]
        new = next(source.flows)
        lane.in_progress += 1
        source.cases -= new.cases
        self.unplanned -= new.cases
        if not source.cases:
            self._end_source(lane)
        return new, lane

    def _add(self, lane: Lane, source: FlowSource) -> None:
        lane.sources.append(source)
        self._with_sources[lane] = None
        self.unplanned += source.cases

    def _end_source(self, lane: Lane) -> None:
        if parent := lane.sources.popleft().forked_in:
            parent.in_progress -= 1
        if not lane.sources:
            del self._with_sources[lane]

    def _next_lane(self, size: WindowSize) -> Lane | None:
        while True:
            if not self._filling:
                due = (lane for lane in self._with_sources if self._is_due(lane, size))
                self._filling.extend(sorted(due, key=lambda lane: not lane.is_forked))
            if not self._filling:
                return None
            lane = self._filling.popleft()
            if lane.sources and lane.in_progress < size.running + self._share(size):
                self._filling.append(lane)
                return lane

    def _is_due(self, lane: Lane, size: WindowSize) -> bool:
        """Only once it is half empty, so that tasks reach the store in batches."""
        return lane.in_progress <= size.running + self._share(size) // 2

    def _share(self, size: WindowSize) -> int:
        return max(SMALLEST_WINDOW, size.waiting // max(1, self._first_lanes))
