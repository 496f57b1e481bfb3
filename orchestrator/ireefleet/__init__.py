"""A compile-and-run farm for IREE. Only what `__all__` lists is public."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ireefleet.fleet import Fleet
    from ireefleet.handle import JobHandle
    from ireefleet_jobs.administration import Collected, Role, User
    from ireefleet_jobs.devices import Device, Node
    from ireefleet_jobs.errors import (
        FleetError,
        ForbiddenError,
        NotFoundError,
        RequestError,
        SpecError,
        UnauthorizedError,
        UnavailableError,
        WaitTimeoutError,
    )
    from ireefleet_jobs.health import DeviceStatus, Health
    from ireefleet_jobs.outcomes import Outcome, Step
    from ireefleet_jobs.report import (
        ArtifactRecord,
        AttemptLog,
        JobState,
        JobSummary,
        Output,
        Progress,
        Report,
        Result,
        Timing,
    )
    from ireefleet_jobs.spec import Benchmark, Call, Case, JobSpec, Limits, Program, Random, Target

__all__ = [  # noqa: RUF022
    "Fleet", "JobHandle",
    "JobSpec", "Program", "Case", "Call", "Target", "Limits", "Benchmark", "Random",
    "Report", "Result", "Output", "Timing", "JobState", "JobSummary", "Progress",
    "ArtifactRecord", "AttemptLog", "Device", "DeviceStatus", "Health", "Node", "Outcome", "Step",
    "FleetError", "RequestError", "SpecError", "NotFoundError", "UnavailableError",
    "WaitTimeoutError", "UnauthorizedError", "ForbiddenError",
    "Collected", "Role", "User",
]  # fmt: skip

_HOMES = ("errors", "outcomes", "devices", "health", "spec", "report", "administration")


def __getattr__(name: str) -> object:
    """Load the interface on first use, so that `ireefleet --help` need not."""
    if name in __all__:
        for home in (*(f"ireefleet_jobs.{each}" for each in _HOMES), "ireefleet.fleet"):
            if hasattr(module := import_module(home), name):
                return getattr(module, name)
    raise AttributeError(f"module 'ireefleet' has no attribute '{name}'")
