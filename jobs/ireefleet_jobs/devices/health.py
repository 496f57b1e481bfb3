"""What the fleet knows of each device: whether it may take work, and the evidence."""

from datetime import datetime
from enum import StrEnum
from typing import Literal

from ireefleet_jobs.base.value import Value
from ireefleet_jobs.devices.inventory import Device

DeviceAction = Literal["drain", "restore", "check"]


class Health(StrEnum):
    """Whether a device may take work."""

    HEALTHY = "healthy"
    UNCHECKED = "unchecked"
    """The known-good suite has not run on it, or cannot be compiled for it."""
    QUARANTINED = "quarantined"
    DRAINED = "drained"
    OFFLINE = "offline"
    """Its node is not up, or cannot reach it."""
    UNUSABLE = "unusable"
    """Its node is out of service. One that was never probed stands in for its devices."""


class DeviceEvent(Value):
    at: datetime
    what: str
    detail: str = ""


class DeviceStatus(Device):
    """A device with its health and its history."""

    node: str
    health: Health
    is_up: bool = False
    is_drained: bool = False
    """Whatever its `health`, which says first that it is offline or quarantined."""
    evidence: str = ""
    """Why the latest check did not pass, or why the node is unusable."""
    confinement: str = ""
    """How its node confines children, and what that node's kernel cannot enforce."""
    checked_at: datetime | None = None
    is_check_pending: bool = False
    running: int = 0
    history: list[DeviceEvent] = []
    """The latest events, newest first."""
