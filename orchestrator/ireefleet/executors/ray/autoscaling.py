"""Show Ray's autoscaler the work that waits, in a form that it can meet in part.

Each waiting task is one placement group that only a new node can hold. So it stays pending, and
takes nothing from the nodes that are there. `request_resources` would not do: the autoscaler grants
it whole or not at all, and it replaces the request of every other user of the cluster.
"""

import logging
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import ray

from ireefleet.executors.executor import Demand, ResourceShape

log = logging.getLogger(__name__)

_MOST_OF_A_SHAPE = 256
"""At a time. As nodes come and the work still waits, as many are shown again."""
_STEADY_TICKS = 4
"""Work that waits for less, as it does while a new node's devices are checked, needs no node."""

RayNode = Mapping[str, Any]


class AutoscalerRequests:
    def __init__(self) -> None:
        self._recent = deque[dict[ResourceShape, int]]([{}], maxlen=_STEADY_TICKS)
        self._groups: dict[ResourceShape, list[Any]] = {}
        self._known: set[str] = set()

    def tick(self, demand: Demand, known: Sequence[RayNode]) -> None:
        """`known` are the nodes that the scheduler has heard of. Until it has heard of a new one,
        groups may lie there, which keeps the autoscaler from adding another for the same work."""
        new = [node for node in known if node["NodeID"] not in self._known]
        self._known = {node["NodeID"] for node in known}
        # A new node may be all that was needed, so the wait for its shapes starts again.
        self._recent.append(
            {shape: n for shape, n in demand.items() if not any(_has(node, shape) for node in new)}
        )
        for shape in {*self._groups, *demand}:
            steady = min(each.get(shape, 0) for each in self._recent)
            # A node like those that are here and cannot do the work would be of no use either.
            is_futile = not shape.fits_a_node and any(
                _has(node, shape) and not is_head(node) for node in known
            )
            self._resize(shape, 0 if is_futile else min(steady, _MOST_OF_A_SHAPE), known)

    def _resize(self, shape: ResourceShape, count: int, known: Sequence[RayNode]) -> None:
        groups = self._groups.setdefault(shape, [])
        while len(groups) > count:
            ray.util.remove_placement_group(groups.pop())
        resources = {"CPU": 1, "GPU": 1} if shape.has_gpu else {"CPU": 1}
        selector = dict(shape.labels)
        if present := [node["NodeID"] for node in known if _has(node, shape)]:
            selector["ray.io/node-id"] = f"!in({','.join(present)})"
        try:
            while len(groups) < count:
                groups.append(
                    ray.util.placement_group([resources], bundle_label_selector=[selector])
                )
        except (TypeError, ValueError) as error:  # The labels are a job's.
            log.warning("Ray refused the demand", extra={"reason": str(error)})
        if not groups:
            del self._groups[shape]


def is_head(node: RayNode) -> bool:
    return "node:__internal_head__" in node["Resources"]


def _has(node: RayNode, shape: ResourceShape) -> bool:
    has_labels = all(node["Labels"].get(key) == value for key, value in shape.labels)
    return has_labels and (not shape.has_gpu or "GPU" in node["Resources"])
