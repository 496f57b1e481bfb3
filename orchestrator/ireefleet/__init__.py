"""A compile-and-run farm for IREE. Only what `__all__` lists is public."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ireefleet._api import *  # noqa: F403

__all__ = [  # noqa: RUF022
    "Fleet", "JobHandle",
    "JobSpec", "Program", "Case", "Call", "Target", "Limits", "Benchmark", "Random",
    "Report", "Result", "Output", "Timing", "JobState", "JobSummary", "Progress",
    "ArtifactRecord", "AttemptLog", "Device", "Node", "Outcome", "Step",
    "FleetError", "RequestError", "SpecError", "NotFoundError", "UnavailableError",
    "WaitTimeoutError",
]  # fmt: skip


def __getattr__(name: str) -> object:
    """Load the interface on first use, so that `ireefleet --help` need not."""
    if name in __all__:
        return getattr(import_module("ireefleet._api"), name)
    raise AttributeError(f"module 'ireefleet' has no attribute '{name}'")
