"""The nodes, and what is booked on each. No Ray, no SQL, no clock."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ireefleet.scheduler.pace import Pace
from ireefleet_jobs.devices import Needs, Node, Site
from ireefleet_jobs.faults import Failure, Fault
from ireefleet_jobs.matching import sites_for

_USABLE_MEMORY = 0.85


@dataclass(frozen=True)
class Booking:
    site: Site
    slots: float
    memory: int
    is_exclusive: bool

    @property
    def physical(self) -> str:
        return self.site.device.physical if self.site.device else "cpu"


@dataclass(eq=False)
class Room:
    """One node's books."""

    node: Node
    slots: int
    """As many as Ray's other users leave."""
    taken_devices: frozenset[str] = frozenset()
    trouble: str = ""
    """Why it is out of service, if it is."""
    tasks: int = 0
    used: float = 0
    memory_used: int = 0
    users: Counter[str] = field(default_factory=Counter)
    exclusive: set[str] = field(default_factory=set)

    @property
    def memory(self) -> int:
        return int(self.node.memory * _USABLE_MEMORY)

    @property
    def is_open(self) -> bool:
        return self.used < self.slots and not self.trouble

    def holds(self, booking: Booking) -> bool:
        physical = booking.physical
        return (
            self.used + booking.slots <= self.slots
            and self.memory_used + booking.memory <= self.memory
            and physical not in self.exclusive
            and not (booking.is_exclusive and self.users[physical])
        )


@dataclass(frozen=True)
class Fit:
    """Where tasks with some needs can run."""

    sites: dict[str, list[Site]]
    most_memory: int


class Capacity:
    def __init__(self) -> None:
        self.rooms: dict[str, Room] = {}
        self.open: dict[str, Room] = {}
        """Those with something free, the one that has waited longest for work first."""
        self.unproven: set[str] = set()
        """Devices that take no work until they have passed a check."""
        self.uncheckable: dict[str, Failure] = {}
        """Those among them whose checks keep ending without a finding, with why."""
        self.pace = Pace()
        self._out_of_service: Mapping[str, str] = {}
        self._fits: dict[Needs, Fit] = {}

    @property
    def nodes(self) -> Collection[Node]:
        return [room.node for room in self.rooms.values()]

    def join(self, node: Node) -> None:
        self.rooms[node.name] = room = Room(self._as_in_service(node), node.slots)
        self._fits.clear()
        self._reopen(room)

    def leave(self, name: str) -> None:
        self.rooms.pop(name, None)
        self.open.pop(name, None)
        self._fits.clear()

    def offer(self, name: str, slots: int, taken_devices: frozenset[str]) -> None:
        if room := self.rooms.get(name):
            room.slots, room.taken_devices = slots, taken_devices
            self._reopen(room)

    def set_trouble(self, name: str, trouble: str) -> None:
        """With none, the node is back in service. Plans count on it all the while."""
        self.rooms[name].trouble = trouble
        self._reopen(self.rooms[name])

    def tasks_on(self, name: str) -> int:
        return self.rooms[name].tasks

    def serves(self, needs: Needs) -> bool:
        """Whether some site that fits is in service, however busy."""
        return any(
            not self._trouble_at(site) for sites in self.fit(needs).sites.values() for site in sites
        )

    def trouble_with(self, needs: Needs) -> Failure | None:
        """What is wrong with the first site that fits and is out of service."""
        sites = (site for each in self.fit(needs).sites.values() for site in each)
        return next(filter(None, map(self._trouble_at, sites)), None)

    def set_out_of_service(self, reasons: Mapping[str, str]) -> None:
        if reasons != self._out_of_service:
            self._out_of_service = reasons
            for room in self.rooms.values():
                room.node = self._as_in_service(room.node)
            self._fits.clear()

    def fit(self, needs: Needs) -> Fit:
        if (fit := self._fits.get(needs)) is None:
            sites: dict[str, list[Site]] = {}
            for site in sites_for(needs, self.nodes):
                sites.setdefault(site.node.name, []).append(site)
            most = max((self.rooms[name].memory for name in sites), default=0)
            fit = self._fits[needs] = Fit(sites, most)
        return fit

    def book(self, booking: Booking) -> None:
        self.open.pop(booking.site.node.name, None)
        self._enter(booking, +1)

    def give_back(self, booking: Booking) -> None:
        self._enter(booking, -1)

    def _enter(self, booking: Booking, sign: int) -> None:
        room = self.rooms[booking.site.node.name]
        room.tasks += sign
        room.used += sign * booking.slots
        room.memory_used += sign * booking.memory
        room.users[booking.physical] += sign
        if booking.is_exclusive:
            room.exclusive ^= {booking.physical}
        self._reopen(room)

    def _trouble_at(self, site: Site) -> Failure | None:
        if trouble := self.rooms[site.node.name].trouble:
            return Failure.of(
                Fault.NODES_GONE, f"Node {site.node.name} is out of service. {trouble}"
            )
        return self.uncheckable.get(site.device.id) if site.device else None

    def _reopen(self, room: Room) -> None:
        if room.is_open:
            self.open.setdefault(room.node.name, room)
        else:
            self.open.pop(room.node.name, None)

    def _as_in_service(self, node: Node) -> Node:
        ids = [device.id for device in node.devices if device.id in self._out_of_service]
        return node.replace(out_of_service={id: self._out_of_service[id] for id in ids})
