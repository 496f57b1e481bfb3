"""Find out what this machine has. Drivers are asked in children, so a broken one costs a note."""

import os
import platform
import re
import socket
import subprocess
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from ireefleet_jobs.backends import BACKENDS
from ireefleet_jobs.devices import Code, Device, Node, toolchain_software
from ireefleet_workers.children.pool import RUNNER, Kind, Pool
from ireefleet_workers.children.process import child_environment
from ireefleet_workers.children.watchdog import Allowance, TaskFailedError, Watchdog
from ireefleet_workers.diagnostics import runtime_problem
from ireefleet_workers.modules import code_in
from ireefleet_workers.resources import usable_cores, usable_memory
from ireefleet_workers.runner.wire import Header
from ireefleet_workers.software import installed_frontends, installed_toolchain

_DRIVER_PATIENCE = 15
_DRIVERS = {kind: backend.driver for kind, backend in BACKENDS.items() if backend.is_gpu}
_VENDORS = {"0x10de": "nvidia", "0x1002": "amd", "0x13b5": "arm", "0x5143": "qualcomm"}
_VENDORS |= {"0x8086": "intel", "cuda": "nvidia", "rocm": "amd"}


def node_name() -> str:
    return os.environ.get("IREEFLEET_NODE_NAME") or socket.gethostname()


def probe_node(pool: Pool, watchdog: Watchdog) -> Node:
    name, toolchain = node_name(), installed_toolchain()
    with ThreadPoolExecutor() as threads:
        listings = {kind: threads.submit(_list, kind, pool, watchdog) for kind in _DRIVERS}
        devices, notes = _cpu_devices(name), []
    for kind, listing in listings.items():
        if isinstance(listed := listing.result(), str):
            notes.append(f"{kind}: {listed}")
        else:
            devices += [gpu_device(name, kind, each) for each in listed]
    devices = visible_devices(devices, is_masked="CUDA_VISIBLE_DEVICES" in os.environ)
    return Node(
        name=name,
        slots=usable_cores(),
        memory=usable_memory(),
        devices=tuple(devices),
        software={toolchain_software(toolchain.version): toolchain.fingerprint}
        | installed_frontends(),
        notes=tuple(notes),
        confinement=str(pool.protection),
    )


def probe_this_machine() -> Node:
    """For a process that is not a worker."""
    with closing(Pool()) as pool:
        return probe_node(pool, Watchdog())


def visible_devices(devices: Sequence[Device], *, is_masked: bool) -> list[Device]:
    """Vulkan ignores `CUDA_VISIBLE_DEVICES` and knows no index, so it follows its CUDA twin."""
    indices = {d.physical: d.facts["index"] for d in devices if "index" in d.facts}
    seen_by_cuda = {device.physical for device in devices if device.kind == "cuda"}
    return [
        device.replace(facts=device.facts | {"index": indices[device.physical]})
        if device.physical in indices
        else device
        for device in {each.id: each for each in devices}.values()
        if not is_masked
        or device.facts.get("vendor") != "nvidia"
        or device.physical in seen_by_cuda
    ]


def gpu_device(node: str, kind: str, listed: Header) -> Device:
    """A device from what its driver says of it."""
    said, path = listed["facts"], listed["path"]
    name = said.get("name") or listed["name"]
    is_software = said.get("type") == "cpu"
    capability = said.get("gpu-compute-capability", "").replace(".", "")
    facts = {
        "vendor": _VENDORS.get(said.get("vendor_id", kind), ""),
        "index": said.get("index", ""),
        "driver": said.get("driver_info") or said.get("driver", ""),
        "memory": said.get("memory", ""),
        "software": "true" if is_software else "",
    }
    return Device(
        # A software device's UUID changes with each release of its driver.
        id=f"{node}/{kind}/{name.split()[0] if is_software else path}",
        kind=kind,
        name=name,
        arch=(capability and kind == "cuda" and f"sm_{capability}")
        or said.get("gpu-arch-name", "").partition(":")[0]
        or BACKENDS[kind].baseline,
        uri=f"{_DRIVERS[kind]}://{path}",
        # CUDA and Vulkan name one GPU by the same UUID, with and without dashes.
        physical="cpu" if is_software else path.replace("-", "").lower().removeprefix("gpu"),
        facts={key: value for key, value in facts.items() if value},
    )


def _list(kind: str, pool: Pool, watchdog: Watchdog) -> list[Header] | str:
    """A driver's devices, or why it has none."""
    allowance = Allowance("The driver", _DRIVER_PATIENCE, "", 8 << 30, threading.Event())
    child = pool.take(Kind(RUNNER))
    try:
        reply, _ = child.ask({"op": "devices", "driver": _DRIVERS[kind]}, (), allowance, watchdog)
    except TaskFailedError as error:
        return error.failure.message.removesuffix(".")
    finally:
        child.discard()
    return reply.get("devices") or runtime_problem(reply.get("error", "the driver has no device"))


def _cpu_devices(node: str) -> list[Device]:
    host = _resolve_cpu("host")
    has, implied = set(host.features), set(_resolve_cpu(host.arch).features)
    changes = [f"+{name}" for name in sorted(has - implied)]
    changes += [f"-{name}" for name in sorted(implied - has)]
    cpu = Device(
        id=f"{node}/cpu",
        kind="cpu",
        name=_cpu_model(),
        arch=host.arch,
        uri="local-task",
        physical="cpu",
        facts={"machine": host.machine, "feature_changes": ",".join(changes)},
        features=frozenset(has),
    )
    vmvx = cpu.replace(id=f"{node}/vmvx", kind="vmvx", arch="vmvx", facts={}, features=frozenset())
    return [cpu, vmvx]


def _resolve_cpu(name: str) -> Code:
    """Ask the compiler, so that names and features are in its own words."""
    cpu = BACKENDS["cpu"]
    flags = [*cpu.device_flags, f"{cpu.arch_flag}={name}", "--compile-to=preprocessing"]
    resolved = subprocess.run(
        [installed_toolchain().compiler, "-", *flags],
        input="func.func @f() { return }",
        env=child_environment(),
        capture_output=True,
        text=True,
        check=True,
    )
    return next(code_in(resolved.stdout))


def _cpu_model() -> str:
    with suppress(OSError):
        if model := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return model[1]
    return platform.machine()
