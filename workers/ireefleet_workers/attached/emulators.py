"""qemu in user mode, which runs one program of another machine on this one."""

import shutil
from pathlib import Path

from ireefleet_jobs.spec.attachments import Attachment

USUAL = Attachment(name="qemu-aarch64", via="qemu", arch="aarch64")
"""Every node that has what it takes has this one, with no file to attach it."""
_DEBIAN_NAMES = {"aarch64": "arm64", "riscv64": "riscv64"}


def command_of(emulator: Attachment) -> list[str]:
    """What goes before the program."""
    return [_program(emulator) or "", "-cpu", emulator.cpu, "-L", str(sysroot_of(emulator))]


def sysroot_of(emulator: Attachment) -> Path:
    return Path(emulator.sysroot or f"/usr/{emulator.arch}-linux-gnu")


def lack(emulator: Attachment) -> str:
    """What this machine lacks for it, with how to get that. Empty if nothing."""
    arch, packages = emulator.arch or "", []
    if not _program(emulator):
        packages.append("qemu-user-static")
    if emulator.sysroot and not Path(emulator.sysroot).is_dir():
        return f"Its sysroot, {emulator.sysroot}, is no folder. Correct it."
    # A user's own tools may be linked statically.
    if not (emulator.sysroot or emulator.tools or any(sysroot_of(emulator).glob("lib/libstdc++*"))):
        packages.append(f"libstdc++6-{_DEBIAN_NAMES[arch]}-cross")
    if not packages:
        return ""
    return f"To emulate {arch}, on Debian or Ubuntu: apt install {' '.join(packages)}"


def _program(emulator: Attachment) -> str | None:
    return shutil.which(f"qemu-{emulator.arch}-static") or shutil.which(f"qemu-{emulator.arch}")
