"""A device's check. It travels as a step does, but is no task and is never stored."""

from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.devices.inventory import Device
from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.protocol.requests import Request


class DeviceChecked(Answer):
    not_run: str = ""
    """Why the suite could not be compiled, which is no fault of the device."""
    found: Device | None = None
    """An attached device, as it is now. Each check probes it again."""


class DeviceCheckRequest(Request):
    """Run the known-good suite. It is the fleet's own work, and belongs to no job."""

    step = Step.VERIFY
    answer_type = DeviceChecked
    runs_a_module = True
    cacheable = False

    of_the_node: bool = False
    """Also prove that the node's disks and its compiler work."""
    only_probes: bool = False
