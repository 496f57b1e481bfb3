"""Install a toolchain, which an attempt does by asking for it."""

from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.protocol.steps.install import InstallRequest
from ireefleet_workers.attempts.attempt import Attempt


def run(request: InstallRequest, attempt: Attempt) -> Answer:
    attempt.command = f"install IREE {attempt.toolchain.version}"
    return Answer()
