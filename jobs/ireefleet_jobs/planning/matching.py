"""Which nodes and devices meet a task's needs, and what is lacking when none does."""

from collections.abc import Collection, Iterable

from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.base.text import shorten
from ireefleet_jobs.devices.inventory import (
    Device,
    Health,
    Needs,
    Node,
    Placement,
    describe_devices,
)
from ireefleet_jobs.iree.backends import BACKENDS
from ireefleet_jobs.spec.frontends import FRONTENDS, install_command

PROBED_FACTS = frozenset({
    "node", "name", "arch", "family", "machine", "vendor", "driver", "memory", "software", "index",
    "cuda_version", "pci_address", "vulkan_target", "via", "cores",
})  # fmt: skip
"""The keys of a selector that are not labels."""


def placements_for(needs: Needs, nodes: Collection[Node]) -> list[Placement]:
    """List those in service that fit. Software never stands in for a GPU that is out of service."""
    placements = _placements_in_service(needs, nodes)
    is_all_software = bool(placements) and all(
        each.device and each.device.is_software for each in placements
    )
    return [] if is_all_software and _has_fitting_gpu(needs, nodes) else placements


def _has_fitting_gpu(needs: Needs, nodes: Collection[Node]) -> bool:
    """Whether real hardware would fit, if it were in service and its node were not avoided."""
    restored = (node.replace(out_of_service={}) for node in nodes)
    placements = _placements_in_service(needs.replace(avoided_node=""), restored)
    return any(each.device and not each.device.is_software for each in placements)


def _placements_in_service(needs: Needs, nodes: Iterable[Node]) -> list[Placement]:
    equipped = [
        node
        for node in nodes
        if node.name != needs.avoided_node and all(_has(node, *item) for item in needs.software)
    ]
    if needs.code is None:
        return [Placement(node=node) for node in equipped if not _node_objection(needs, node)]
    placements = [
        Placement(node=node, device=device)
        for node in equipped
        for device in node.devices
        if device.kind == needs.code.kind and not _objection(needs, node, device)
    ]
    return [
        placement
        for placement in placements
        if placement.device and not placement.device.is_emulated
    ] or placements


def waits_for_a_drain(needs: Needs, nodes: Iterable[Node]) -> bool:
    """Whether a drained device would fit. Somebody means to restore it, so work should wait."""

    def restored(node: Node) -> Node:
        rest = {id: why for id, why in node.out_of_service.items() if why != Health.DRAINED}
        return node.replace(out_of_service=rest)

    drained = (node for node in nodes if Health.DRAINED in node.out_of_service.values())
    return bool(placements_for(needs, [restored(node) for node in drained]))


def why_work_waits(needs: Needs, nodes: Collection[Node]) -> str:
    lack = explain_lack(needs, nodes)
    return f"{lack} It waits until that is restored." if waits_for_a_drain(needs, nodes) else lack


def unplaceable(needs: Needs, nodes: Collection[Node]) -> Failure:
    """The failure of work that no placement fits."""
    return Failure.of(Fault.NO_DEVICE if needs.code else Fault.NO_NODE, explain_lack(needs, nodes))


def explain_lack(needs: Needs, nodes: Collection[Node]) -> str:
    """Why no placement meets the needs, with the next step."""
    if not nodes:
        return "The fleet has no usable node. See `ireefleet devices`, or start one."
    for name, fingerprint in needs.software:
        if not any(_has(node, name, fingerprint) for node in nodes):
            if name in FRONTENDS:
                return f"It needs {name}, which no node has. Install it: {install_command(name)}"
            have = sorted({n for node in nodes for n in node.software if n not in FRONTENDS})
            return f"It needs {name}, but the fleet has {', '.join(have)}. Install it on a node."
    if needs.code is None:
        objections = [f"{n.name} {why}" for n in nodes if (why := _node_objection(needs, n))]
        if objections:
            return f"It needs a node, but {'; '.join(objections[:3])}. See `ireefleet devices`."
        return f"No one node has all of {', '.join(dict(needs.software))}. Install them together."
    candidates = [(n, d) for n in nodes for d in n.devices if d.kind == needs.code.kind]
    if needs.device_id:
        candidates = [(n, d) for n, d in candidates if d.id == needs.device_id]
        if not candidates:
            return f"Its one device, {needs.device_id}, is gone. Bring it back, and retry the job."
    if not needs.may_emulate:
        candidates = [(n, d) for n, d in candidates if not d.is_emulated]
    could_use_software = bool(_placements_in_service(needs, nodes))
    if could_use_software:
        candidates = [(n, d) for n, d in candidates if not d.is_software]
    objections = [
        f"{device.id} {_objection(needs, node, device) or 'is on a node without the software'}"
        for node, device in candidates
    ]
    have_only = describe_devices(device for node in nodes for device in node.devices)
    lack = "; ".join(objections[:3]) or f"the fleet has only {have_only}"
    if could_use_software:
        return (
            f"It needs {needs.code}, but {lack}. See `ireefleet devices`, or to run it in "
            'software, give the target `on = { software = "true" }`.'
        )
    if any(d.id in node.out_of_service or "unreached" in d.facts for node, d in candidates):
        return f"It needs {needs.code}, but {lack}. See `ireefleet devices`."
    said = f"It needs {needs.code}, but {lack}. Add such a device, or pass --compile-only."
    if needs.may_emulate and not any(d.is_emulated for _, d in candidates):
        return f"{said}\nNo node can emulate it. `ireefleet doctor` says what to install."
    if not needs.may_emulate and placements_for(needs.replace(may_emulate=True), nodes):
        return f"{said}\nWith --emulate, qemu would run it."
    notes = ((n, note) for n in nodes for note in n.notes if note.startswith(f"{needs.code.kind}:"))
    if not candidates and (noted := next(notes, None)):
        return f"{said}\n{noted[0].name} has no {shorten(noted[1], 300)}"
    return said


def _has(node: Node, name: str, fingerprint: str) -> bool:
    return name in node.software and fingerprint in ("", node.software[name])


def _node_objection(needs: Needs, node: Node) -> str:
    """Importing and compiling are work of the node's CPU, and stop when that is out of service."""
    cpu = next((device for device in node.devices if device.kind == "cpu"), None)
    if cpu and cpu.id in node.out_of_service:
        return f"is {node.out_of_service[cpu.id]}"
    return _unmet_selector(needs, node, cpu)


def _objection(needs: Needs, node: Node, device: Device) -> str:
    assert needs.code
    if needs.device_id not in ("", device.id) or needs.other_than == device.id:
        return "is not the device that was asked for"
    if device.is_emulated and not needs.may_emulate:
        return "is an emulator"
    if device.id in node.out_of_service:
        return f"is {node.out_of_service[device.id]}"
    return _unmet_selector(needs, node, device) or BACKENDS[device.kind].lacks(device, needs.code)


def _unmet_selector(needs: Needs, node: Node, device: Device | None) -> str:
    if not needs.on:
        return ""
    facts = node.labels | {"node": node.name, "software": "false", "via": "runner"}
    if device:
        family = BACKENDS[device.kind].family(device)
        facts |= (
            device.labels
            | device.facts
            | {"name": device.name, "arch": device.arch, "family": family}
        )
    unmet = (f"does not have {key} = {value}" for key, value in needs.on if facts.get(key) != value)
    return next(unmet, "")
