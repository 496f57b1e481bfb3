"""The boards and the emulators of a node, as devices. An emulator is qemu in user mode."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ireefleet_jobs.devices.inventory import Device
from ireefleet_jobs.spec.attachments import Attachment
from ireefleet_workers.attached.board import Board

USUAL_EMULATOR = Attachment(name="qemu-aarch64", via="qemu", arch="aarch64")
"""Every node that has what it takes has this one, with no file to attach it."""
_DEBIAN_NAMES = {"aarch64": "arm64", "riscv64": "riscv64"}


def emulator_command(emulator: Attachment) -> list[str]:
    """What goes before the program."""
    return [_program(emulator) or "", "-cpu", emulator.cpu, "-L", str(sysroot_of(emulator))]


def sysroot_of(emulator: Attachment) -> Path:
    return Path(emulator.sysroot or f"/usr/{emulator.arch}-linux-gnu")


def emulator_lack(emulator: Attachment) -> str:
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


@dataclass(frozen=True)
class AttachedDevice:
    attachment: Attachment
    board: Board | None
    """None for an emulator."""

    @staticmethod
    def of(attachment: Attachment, node_folder: Path) -> "AttachedDevice":
        is_board = attachment.via == "ssh"
        return AttachedDevice(attachment, Board(attachment, node_folder) if is_board else None)


def usual_emulators(attached: Sequence[Attachment] = ()) -> list[Attachment]:
    """List the emulators that this machine has by default, unless its owner attaches their like."""
    usual = USUAL_EMULATOR
    is_replaced = any(
        each.name == usual.name or (each.via, each.arch) == (usual.via, usual.arch)
        for each in attached
    )
    is_native = os.uname().machine == usual.arch
    return [] if is_replaced or is_native or emulator_lack(usual) else [usual]


def unprobed_device(attachment: Attachment, node: str) -> Device:
    machine = attachment.arch or ""
    is_usual = attachment is USUAL_EMULATOR
    facts = {"via": attachment.via, "machine": machine, "feature_changes": ""}
    return Device(
        id=f"{node}/cpu/{attachment.name}",
        kind="cpu",
        name=attachment.name,
        arch=machine,
        uri="local-task",
        physical=f"board {attachment.host}" if attachment.host else "cpu",
        facts=facts | ({"on_demand": "true"} if is_usual else {}),
        absent_features=frozenset() if is_usual else None,
        labels=attachment.labels,
    )
