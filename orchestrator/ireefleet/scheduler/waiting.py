"""Why work is not running, in words: for each job, and for the fleet as a whole."""

from collections.abc import Collection

from ireefleet.scheduler.capacity import Capacity
from ireefleet.scheduler.lifecycle import TaskClaim

STARTING = "The nodes are starting."


def why_job_waits(
    claim: TaskClaim,
    lack: str,
    unchecked: str,
    blocked: Collection[str],
    running: Collection[TaskClaim],
    fleet: Capacity,
) -> str:
    """`unchecked` is a device whose check it waits for. `blocked` has the reasons of the orders
    that wait on their nodes, the job's own first."""
    if lack:
        return f"It waits for a device or a node. {lack}"
    if blocked:
        return f"It waits for a device. {next(iter(blocked))}"
    # A GPU that another user of Ray holds is not checked meanwhile, and that is the reason to give.
    if unchecked and not any(
        unchecked in node_usage.taken_devices for node_usage in fleet.usage_by_node.values()
    ):
        return f"It waits for {unchecked} to pass its check."
    if any(each.priority > claim.priority for each in running):
        return "It waits behind jobs of higher priority."
    if running:
        return "It waits for its turn: the slots that fit it are busy."
    if any(
        node_usage.taken_devices or not node_usage.slots
        for node_usage in fleet.usage_by_node.values()
    ):
        return "It waits for CPUs or GPUs that other users of Ray hold."
    return ""


def why_fleet_is_idle(fleet: Capacity) -> str:
    """Empty while work can start. A fleet with no node can: its demand may bring one."""
    if fleet.usage_by_node and all(
        node_usage.trouble for node_usage in fleet.usage_by_node.values()
    ):
        return "Every node is out of service."
    return ""
