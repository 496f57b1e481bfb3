"""The boards and emulators of a node, as devices."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ireefleet_jobs.devices.inventory import Device
from ireefleet_jobs.spec.attachments import Attachment
from ireefleet_workers.attached import emulators
from ireefleet_workers.attached.board import Board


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
    """Those that this machine has without being told, unless its owner attaches their like."""
    usual = emulators.USUAL
    is_replaced = any(
        each.name == usual.name or (each.via, each.arch) == (usual.via, usual.arch)
        for each in attached
    )
    is_native = os.uname().machine == usual.arch
    return [] if is_replaced or is_native or emulators.lack(usual) else [usual]


def unprobed_device(attachment: Attachment, node: str) -> Device:
    machine, is_usual = attachment.arch or "", attachment is emulators.USUAL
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
