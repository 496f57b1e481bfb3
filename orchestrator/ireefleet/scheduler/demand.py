"""The work in hand as the resources that it could use, for Ray's autoscaler."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from ireefleet_jobs.backends import BACKENDS
from ireefleet_jobs.devices import Needs, Pairs
from ireefleet_jobs.matching import PROBED_FACTS

_MOST_OF_A_KIND = 1000


@dataclass(frozen=True, order=True)
class Bundle:
    """One CPU, and maybe one GPU, on a node with these labels."""

    has_gpu: bool
    labels: Pairs


def bundles_for(counts: Mapping[Needs, int]) -> tuple[Bundle, ...]:
    """Work that is bound to one device is left out, since no new node would help it."""
    wanted = Counter[Bundle]()
    for needs, count in counts.items():
        if not needs.device_id:
            is_gpu = needs.code is not None and BACKENDS[needs.code.kind].is_gpu
            labels = tuple(sorted(each for each in needs.on if each[0] not in PROBED_FACTS))
            wanted[Bundle(is_gpu and ("software", "true") not in needs.on, labels)] += count
    return tuple(b for b in sorted(wanted) for _ in range(min(wanted[b], _MOST_OF_A_KIND)))
