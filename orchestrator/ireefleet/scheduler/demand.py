"""The work in hand as the resources that it could use, for Ray's autoscaler."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from ireefleet_jobs.backends import BACKENDS
from ireefleet_jobs.devices import Needs, Pairs
from ireefleet_jobs.matching import PROBED_FACTS

_MOST_OF_A_KIND = 1000
_WORD = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_LABEL = re.compile(rf"([a-z0-9]([a-z0-9.-]{{0,251}}[a-z0-9])?/)?{_WORD}=({_WORD})?", re.ASCII)
"""Ray refuses a request that has any other, or reads it as an operator."""


@dataclass(frozen=True, order=True)
class Bundle:
    """One CPU, and maybe one GPU, on a node with these labels."""

    has_gpu: bool
    labels: Pairs


def bundles_for(counts: Mapping[Needs, int]) -> tuple[Bundle, ...]:
    """Work that no new node would help is left out: it is bound to one device, or to a label that
    no node can have."""
    wanted = Counter[Bundle]()
    for needs, count in counts.items():
        labels = tuple(sorted(each for each in needs.on if each[0] not in PROBED_FACTS))
        if not needs.device_id and all(_LABEL.fullmatch(f"{k}={v}") for k, v in labels):
            is_gpu = needs.code is not None and BACKENDS[needs.code.kind].is_gpu
            wanted[Bundle(is_gpu and ("software", "true") not in needs.on, labels)] += count
    return tuple(b for b in sorted(wanted) for _ in range(min(wanted[b], _MOST_OF_A_KIND)))
