"""Which nodes and devices meet a task's needs, and what is lacking when none does."""

from collections.abc import Collection, Iterable

from ireefleet_jobs.backends import BACKENDS
from ireefleet_jobs.devices import Device, Needs, Node, Site, describe_devices
from ireefleet_jobs.frontends import FRONTENDS, install_command


def sites_for(needs: Needs, nodes: Iterable[Node]) -> list[Site]:
    equipped = [node for node in nodes if all(_has(node, *item) for item in needs.software)]
    if needs.code is None:
        return [Site(node=node) for node in equipped]
    return [
        Site(node=node, device=device)
        for node in equipped
        for device in node.devices
        if device.kind == needs.code.kind and not _objection(needs, node, device)
    ]


def explain_lack(needs: Needs, nodes: Collection[Node]) -> str:
    """Why no site meets the needs, with the next step."""
    if not nodes:
        return "The fleet has no nodes. Start one, then run the job again."
    for name, fingerprint in needs.software:
        if not any(_has(node, name, fingerprint) for node in nodes):
            if name in FRONTENDS:
                return f"It needs {name}, which no node has. Install it: {install_command(name)}"
            have = sorted({n for node in nodes for n in node.software if n not in FRONTENDS})
            return f"It needs {name}, but the fleet has {', '.join(have)}. Install it on a node."
    if needs.code is None:
        return f"No one node has all of {', '.join(dict(needs.software))}. Install them together."
    objections = [
        f"{device.id} {_objection(needs, node, device) or 'is on a node without the software'}"
        for node in nodes
        for device in node.devices
        if device.kind == needs.code.kind
    ]
    have_only = describe_devices(device for node in nodes for device in node.devices)
    lack = "; ".join(objections[:3]) or f"the fleet has only {have_only}"
    return f"It needs {needs.code}, but {lack}. Add such a device, or pass --compile-only."


def _has(node: Node, name: str, fingerprint: str) -> bool:
    return name in node.software and fingerprint in ("", node.software[name])


def _objection(needs: Needs, node: Node, device: Device) -> str:
    assert needs.code
    if needs.device_id not in ("", device.id):
        return f"is not {needs.device_id}"
    facts = (
        node.labels | device.facts | {"node": node.name, "name": device.name, "arch": device.arch}
    )
    for key, value in needs.on:
        if facts.get(key) != value:
            return f"does not have {key} = {value}"
    return BACKENDS[device.kind].lacks(device, needs.code)
