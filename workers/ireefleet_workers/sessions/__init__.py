"""The ways to run a module on a device. A new one implements `DeviceSession`."""

from ireefleet_jobs.iree.toolchains import Toolchain
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.sessions.runner import RunnerSession
from ireefleet_workers.sessions.session import DeviceSession
from ireefleet_workers.sessions.tools import ToolSession

SESSIONS: dict[str, type[DeviceSession]] = {
    "runner": RunnerSession,
    "tools": ToolSession,
    "qemu": ToolSession,
    "ssh": ToolSession,
}
"""By a device's fact `via`. One that has none is reached through a runner, or else by `tools`."""


def open_session(
    attempt: Attempt,
    toolchain: Toolchain | None = None,
    driver: str | None = None,
    *,
    for_timing: bool = False,
    by_tools: bool = False,
) -> DeviceSession:
    """Open a session on the attempt's device. For a build folder, its tools do the work."""
    assert attempt.device
    usual = "tools" if by_tools or (toolchain and toolchain.build) else "runner"
    kind = SESSIONS[attempt.device.facts.get("via", usual)]
    return kind(attempt, attempt.device.uri_with(driver), toolchain, for_timing=for_timing)
