"""Which waiting task goes to which free slot. No Ray, no SQL, no clock."""

from collections.abc import Collection

from ireefleet.scheduler.backlog import Backlog
from ireefleet.scheduler.lifecycle import Task
from ireefleet_jobs.devices import Needs, Node, Site
from ireefleet_jobs.matching import sites_for


class Capacity:
    """The nodes, and how many slots of each are free."""

    def __init__(self) -> None:
        self._nodes: dict[str, Node] = {}
        self._sites: dict[Needs, list[Site]] = {}
        self.free: dict[str, int] = {}

    @property
    def nodes(self) -> Collection[Node]:
        return self._nodes.values()

    def join(self, node: Node) -> None:
        self._nodes[node.name], self.free[node.name] = node, node.slots
        self._sites.clear()

    def leave(self, name: str) -> None:
        del self._nodes[name], self.free[name]
        self._sites.clear()

    def sites(self, needs: Needs) -> list[Site]:
        if needs not in self._sites:
            self._sites[needs] = sites_for(needs, self.nodes)
        return self._sites[needs]

    def give_back(self, needs: Needs, node: Node) -> None:
        self.free[node.name] += slots_taken(needs, node)


def slots_taken(needs: Needs, node: Node) -> int:
    return node.slots if needs.alone else 1


def place(backlog: Backlog, capacity: Capacity) -> list[tuple[Task, Site]]:
    """Take tasks from the backlog, in its order, for as long as they fit.

    A task that needs a node alone reserves one when its turn comes. The node then takes nothing
    new until it is empty, or a stream of small tasks would keep that one waiting for ever.
    """
    placed = []
    reserved: set[str] = set()
    heads = {needs: task for needs in backlog.all_needs() if (task := backlog.head(needs))}
    while heads:
        needs, task = min(heads.items(), key=lambda head: backlog.order(head[1]))
        del heads[needs]
        sites = [site for site in capacity.sites(needs) if site.node.name not in reserved]
        if not sites:
            continue
        site = max(sites, key=lambda site: capacity.free[site.node.name] / site.node.slots)
        if capacity.free[site.node.name] < slots_taken(needs, site.node):
            if needs.alone:
                reserved.add(site.node.name)
            continue
        capacity.free[site.node.name] -= slots_taken(needs, site.node)
        backlog.serve(task)
        placed.append((task, site))
        if following := backlog.head(needs):
            heads[needs] = following
    return placed
