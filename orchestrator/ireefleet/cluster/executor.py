"""What carries the scheduler's orders to nodes, and tells it of events."""

from collections.abc import Callable, Iterable, Sequence

from ireefleet.cluster.events import Event
from ireefleet.cluster.link import Link
from ireefleet.scheduler.demand import Demand
from ireefleet_jobs.orders import Order


class Executor:
    """A subclass finds the nodes, and keeps a link to each."""

    def __init__(self) -> None:
        self.links: dict[str, Link] = {}
        self.demand: Demand = {}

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


StartExecutor = Callable[[Callable[[Event], None], Callable[[], bool]], Executor]
"""Takes where to send events, and what tells whether its scheduler still leads."""
