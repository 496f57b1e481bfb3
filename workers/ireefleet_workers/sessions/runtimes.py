"""Whose `iree-run-module` a device uses for a toolchain."""

import os
from dataclasses import dataclass
from pathlib import Path

from ireefleet_jobs.base.faults import Fault
from ireefleet_jobs.iree.toolchains import RUN_TOOL, Toolchain
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.attempts.toolchains import provide_runtime
from ireefleet_workers.base.software import installed_toolchain
from ireefleet_workers.children.watchdog import failed


@dataclass(frozen=True)
class Runtime:
    """A folder of IREE's runtime tools."""

    folder: Path
    owner: str
    """For messages, such as `IREE 3.14.0`."""
    identity: str = ""
    """Of its contents. Empty for the device's own `tools`, which on a board are already there."""
    is_build: bool = False


def runtime_for(attempt: Attempt, toolchain: Toolchain | None) -> Runtime:
    """A build's own, else the device's own, else the wheel's. A build never gets a wheel's."""
    assert attempt.device
    here = os.uname().machine
    attachment = attempt.attached.attachment if attempt.attached else None
    machine = attempt.device.facts["machine"] if attachment else here
    name = toolchain.name if toolchain else installed_toolchain().version
    if toolchain and f"{machine}/{RUN_TOOL}" in toolchain.build:
        folder = attempt.provide(toolchain).root / machine
        return Runtime(folder, f"toolchain {name}", toolchain.content_id, is_build=True)
    if attachment and attachment.tools:
        return Runtime(Path(attachment.tools), f"the folder {attachment.tools}")
    if machine == here and not (toolchain and toolchain.build):
        installed = attempt.provide(toolchain)
        identity = f"{name} {installed.fingerprint} {machine}"
        return Runtime(installed.tool(RUN_TOOL).parent, f"IREE {name}", identity)
    if toolchain and toolchain.digests:
        raise failed(
            Fault.UNSUPPORTED,
            f"Toolchain {name} has no {RUN_TOOL} for {machine}. Cross-compile the runtime, and "
            f"add both folders: ireefleet toolchain add {name} BUILD {machine.upper()}_BUILD",
        )
    folder = provide_runtime(name, machine, attempt.toolchains_folder, attempt)
    return Runtime(folder, f"IREE {name}", f"{name} {machine}")
