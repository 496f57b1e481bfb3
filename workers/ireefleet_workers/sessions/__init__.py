"""The ways to run a module on a device. A new one implements `DeviceSession`."""

from ireefleet_jobs.iree.toolchains import Toolchain
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.sessions.runner import RunnerSession
from ireefleet_workers.sessions.session import DeviceSession

SESSIONS: dict[str, type[DeviceSession]] = {
    "runner": RunnerSession,
}
"""By a device's fact `via`. One that has none is reached through a runner."""


def open_session(
    attempt: Attempt,
    toolchain: Toolchain | None = None,
    driver: str | None = None,
    *,
    for_timing: bool = False,
) -> DeviceSession:
    """On the attempt's device."""
    assert attempt.device
    kind = SESSIONS[attempt.device.facts.get("via", "runner")]
    return kind(attempt, attempt.device.uri_with(driver), toolchain, for_timing=for_timing)
