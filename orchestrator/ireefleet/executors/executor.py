"""The interface between the scheduler and its nodes: start, orders and demand."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ireefleet.executors.events import Event
from ireefleet.executors.link import NodeLink
from ireefleet.store.artifacts import Artifacts
from ireefleet_jobs.devices.inventory import Pairs
from ireefleet_jobs.protocol.tasks import Order
from ireefleet_workers.node.settings import AgentSettings


@dataclass(frozen=True)
class ResourceShape:
    """One CPU, and maybe one GPU, on a node with these labels."""

    has_gpu: bool
    labels: Pairs
    fits_a_node: bool
    """Whether some node of the fleet has what the work needs, which Ray cannot be told."""


Demand = Mapping[ResourceShape, int]


@dataclass(frozen=True)
class ExecutorSettings:
    agent: AgentSettings
    folder: Path
    """An empty one, which is removed when the scheduler ends."""
    cluster: str | None = None
    """The address of a cluster's head. None means this machine alone."""
    ports: range | None = None
    """Those that it may listen on in a cluster. None means any."""


@dataclass(frozen=True)
class SchedulerAccess:
    """What an executor may use of its scheduler."""

    artifacts: Artifacts
    emit: Callable[[Event], None]
    still_leads: Callable[[], bool]
    """To be asked before an agent starts, which would put out a successor's."""


class Executor(ABC):
    """Finds the nodes and keeps a link to each. It decides nothing: no placing, no retrying.

    One is made before its scheduler has a thread, a database or the lease. It may prepare then, but
    must touch no node's folder before `start`.
    """

    def __init__(self) -> None:
        self.links: dict[str, NodeLink] = {}
        self.demand: Demand = {}
        self.is_ending = False

    @abstractmethod
    def start(self, settings: ExecutorSettings, scheduler: SchedulerAccess) -> None:
        """Return at once, and go on in threads. Emit `NodesProbed` once all nodes have joined."""

    def end(self) -> None:
        """Start no agent again. The scheduler's whole session is about to be killed."""
        self.is_ending = True

    def carry_out(self, orders: Iterable[tuple[str, Order]], aborts: Sequence[str]) -> None:
        """An order for a node that has just left is dropped: its departure ends the attempt."""
        for link in list(self.links.values()) if aborts else ():
            for order_id in aborts:
                link.abort(order_id)
        for node, order in orders:
            if found := self.links.get(node):
                found.send(order)

    def abort_all(self) -> None:
        for link in list(self.links.values()):
            link.abort_all()
