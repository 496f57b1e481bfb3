"""The work that waits, in the terms that an autoscaler understands."""

from collections.abc import Mapping
from dataclasses import dataclass

from ireefleet_jobs.devices.inventory import Pairs


@dataclass(frozen=True)
class ResourceShape:
    """One CPU, and maybe one GPU, on a node with these labels."""

    has_gpu: bool
    labels: Pairs
    fits_a_node: bool
    """Whether some node of the fleet has what the work needs, which Ray cannot be told."""


Demand = Mapping[ResourceShape, int]
