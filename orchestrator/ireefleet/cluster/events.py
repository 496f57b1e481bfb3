"""What the cluster tells the scheduler."""

from dataclasses import dataclass

from ireefleet.store.artifacts import Staged
from ireefleet_jobs.devices import Node
from ireefleet_jobs.tasks import Reply
from ireefleet_jobs.value import Digest


@dataclass(frozen=True)
class NodeJoined:
    node: Node


@dataclass(frozen=True)
class NodeLeft:
    name: str
    reason: str


@dataclass(frozen=True)
class Surveyed:
    """Every node that is there has been probed, so what is lacking now is really lacking."""


@dataclass(frozen=True)
class Replied:
    order_id: str
    reply: Reply
    made: list[Staged]


@dataclass(frozen=True)
class InputDamaged:
    order_id: str
    digest: Digest


Event = NodeJoined | NodeLeft | Surveyed | Replied | InputDamaged
