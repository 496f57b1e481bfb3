"""From what the drivers say of their GPUs to a node's devices. One card may show in several."""

import re
import struct
from collections import Counter
from collections.abc import Mapping, Sequence

from ireefleet_jobs.devices.inventory import Device
from ireefleet_jobs.iree.backends import BACKENDS
from ireefleet_workers.runner.wire import Header

_VENDORS = {"0x10de": "nvidia", "0x1002": "amd", "0x13b5": "arm", "0x5143": "qualcomm"}
_VENDORS |= {"0x8086": "intel", "cuda": "nvidia", "rocm": "amd"}
MASKS = {"cuda": ("CUDA_VISIBLE_DEVICES",), "rocm": ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")}
_TARGETS_BY_NAME = (
    (r"RTX 50\d\d\b(?<!5000)|RTX PRO .*Blackwell", "sm_120"),
    (r"\b(G?H[12]00|H20|H800)\b", "sm_90"),
    (r"RTX 40\d\d\b(?<!4000)|\bAda\b|\bL40?S?\b", "sm_89"),
    (r"RTX 30\d\d\b(?<!3000)|RTX A\d{3,4}|\bA(10G?|16|40)\b", "sm_86"),
    (r"\bA(100|800|30)\b", "sm_80"),
    (r"RTX 20\d\d\b(?<!2000)|Quadro RTX|\bT4\b", "sm_75"),
    (r"gfx120\d|GFX120\d|NAVI4\d|RX 9\d{3}\b", "rdna4"),
    (r"gfx11\d\d|GFX11\d\d|NAVI3\d|RX 7\d{3}", "rdna3"),
    (r"gfx103\d|NAVI2\d|RX 6\d{3}", "rdna2"),
    (r"gfx101\d|NAVI1\d|RX 5\d{3}", "rdna1"),
    (r"Adreno", "adreno"),
)
"""Vulkan names a device's model, but not its architecture."""


def gpu_devices(node: str, kind: str, listed: Sequence[Header]) -> list[Device]:
    """AMD's cards that have no UUID all give HIP the same one, and are opened by their place."""
    shared = {path for path, count in Counter(e["path"] for e in listed).items() if count > 1}
    devices = []
    for place, each in enumerate(listed):
        device = gpu_device(node, kind, each)
        if kind == "rocm" and each["path"] in shared:
            address = device.facts.get("pci_address", str(place))
            device = device.replace(id=f"{node}/rocm/{address}", uri=f"hip://{place}")
            device = device.replace(physical=f"pci-{address}")
        devices.append(device)
    return list({device.id: device for device in devices}.values())


def gpu_device(node: str, kind: str, listed: Header) -> Device:
    said, path = listed["facts"], listed["path"]
    name, is_software = said.get("name") or listed["name"], said.get("type") == "cpu"
    vendor = _VENDORS.get(said.get("vendor_id", kind), "")
    # CUDA and Vulkan name one GPU by the same UUID, with and without dashes. HIP has another.
    uuid = path.replace("-", "").lower().removeprefix("gpu")
    address = said.get("pci_address", "")
    if (kind, vendor) == ("vulkan", "amd"):
        address = _pci_address_in(uuid)
    facts = {
        "vendor": vendor,
        "index": said.get("index", ""),
        "driver": said.get("driver_info") or said.get("driver", ""),
        "cuda_version": said.get("driver-max-cuda-version", ""),
        "memory": said.get("memory", ""),
        "pci_address": address,
        "software": "true" if is_software else "",
        "vulkan_target": _vulkan_target(name) if kind == "vulkan" else "",
    }
    card = f"pci-{address}" if address else uuid
    return Device(
        # A software device's UUID changes with each release of its driver.
        id=f"{node}/{kind}/{name.split()[0] if is_software else path}",
        kind=kind,
        name=name,
        arch=_arch(kind, said),
        uri=f"{BACKENDS[kind].driver}://{path}",
        physical="cpu" if is_software else card,
        facts={key: value for key, value in facts.items() if value},
    )


def join_twins(devices: Sequence[Device], environment: Mapping[str, str]) -> list[Device]:
    """Vulkan heeds no `…_VISIBLE_DEVICES` and knows no index, so it follows CUDA or HIP."""
    twins = {device.card: device for device in devices if device.kind in MASKS}
    masked = {_VENDORS[kind] for kind, names in MASKS.items() if environment.keys() & names}
    joined = []
    for device in devices:
        if device.kind == "vulkan" and (twin := twins.get(device.card)):
            facts = {key: text for key, text in twin.facts.items() if key in ("index", "memory")}
            facts["vulkan_target"] = _vulkan_target(twin.arch) or twin.arch
            joined.append(device.replace(facts=device.facts | facts))
        elif device.kind != "vulkan" or device.facts.get("vendor") not in masked:
            joined.append(device)
    return joined


def _arch(kind: str, said: Mapping[str, str]) -> str:
    if kind == "cuda" and (capability := said.get("gpu-compute-capability")):
        return f"sm_{capability.replace('.', '')}"
    return said.get("gpu-arch-name", "").partition(":")[0] or BACKENDS[kind].baseline


def _vulkan_target(name: str) -> str:
    if mali := re.search(r"Mali-G\d+", name):
        return mali[0].lower()
    return next((target for models, target in _TARGETS_BY_NAME if re.search(models, name)), "")


def _pci_address_in(uuid: str) -> str:
    """Mesa makes an AMD card's UUID of its PCI address. Empty if this one is not made so."""
    if not re.fullmatch(r"[0-9a-f]{32}", uuid):
        return ""
    domain, bus, slot, function = struct.unpack("<4I", bytes.fromhex(uuid))
    is_address = domain < 1 << 16 and bus < 256 and slot < 32 and function < 8
    return f"{domain:04x}:{bus:02x}:{slot:02x}.{function}" if is_address else ""
