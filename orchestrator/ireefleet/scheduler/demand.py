"""The work that waits, as the resources that it could use, for Ray's autoscaler."""

import re
from collections import Counter
from collections.abc import Callable, Mapping

from ireefleet.executors.demand import Demand, ResourceShape
from ireefleet_jobs.devices.inventory import Needs
from ireefleet_jobs.iree.backends import BACKENDS
from ireefleet_jobs.planning.matching import PROBED_FACTS

_WORD = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_LABEL = re.compile(rf"([a-z0-9]([a-z0-9.-]{{0,251}}[a-z0-9])?/)?{_WORD}=({_WORD})?", re.ASCII)
"""Ray refuses a request that has any other, or reads it as an operator."""


def demand_of(waiting: Mapping[Needs, int], fits_a_node: Callable[[Needs], bool]) -> Demand:
    """Work that no new node would help is left out: it is bound to one device or one node, or to
    a label that no node can have."""
    wanted = Counter[ResourceShape]()
    for needs, count in waiting.items():
        labels = tuple(sorted(each for each in needs.on if each[0] not in PROBED_FACTS))
        is_bound = needs.device_id or "node" in dict(needs.on)
        if not is_bound and all(_LABEL.fullmatch(f"{k}={v}") for k, v in labels):
            is_gpu = needs.code is not None and BACKENDS[needs.code.kind].is_gpu
            has_gpu = is_gpu and ("software", "true") not in needs.on
            wanted[ResourceShape(has_gpu, labels, fits_a_node(needs))] += count
    return wanted
