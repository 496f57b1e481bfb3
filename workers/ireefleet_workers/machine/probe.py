"""Find out what this machine has. Drivers are asked in children, so a broken one costs a note."""

import os
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from ireefleet_jobs.devices.inventory import CodeTarget, Device, Node, toolchain_software
from ireefleet_jobs.iree.backends import BACKENDS
from ireefleet_workers.attached.devices import unprobed_device, usual_emulators
from ireefleet_workers.base.diagnostics import runtime_problem
from ireefleet_workers.base.module_info import EMPTY_PROGRAM, code_in
from ireefleet_workers.base.resources import cpu_name, usable_cores, usable_memory
from ireefleet_workers.base.software import installed_frontends, installed_toolchain
from ireefleet_workers.children.pool import RUNNER, ChildKind, ChildPool
from ireefleet_workers.children.process import child_environment
from ireefleet_workers.children.watchdog import ChildLimits, TaskFailedError, Watchdog
from ireefleet_workers.machine.gpus import MASKS, gpu_devices, join_twins
from ireefleet_workers.machine.prebuilt import PrebuiltSoftware
from ireefleet_workers.runner.wire import Header

_DRIVER_PATIENCE = 15
_DRIVERS = {kind: backend.driver for kind, backend in BACKENDS.items() if backend.is_gpu}


def node_name() -> str:
    return os.environ.get("IREEFLEET_NODE_NAME") or socket.gethostname()


def probe_node(
    pool: ChildPool, watchdog: Watchdog, name: str = "", prebuilt: PrebuiltSoftware | None = None
) -> Node:
    name, notes = name or node_name(), []
    software = prebuilt.software if prebuilt else _installed_software()
    with ThreadPoolExecutor() as threads:
        listings = {kind: threads.submit(_list, kind, pool, watchdog) for kind in _DRIVERS}
        devices = _cpu_devices(name, prebuilt)
    for kind, listing in listings.items():
        if isinstance(listed := listing.result(), str):
            masks = "".join(
                f"{m}={os.environ[m]!r} is set. " for m in MASKS.get(kind, ()) if m in os.environ
            )
            notes.append(f"{kind}: {masks}{listed}")
        else:
            devices += gpu_devices(name, kind, listed)
    devices += [unprobed_device(each, name) for each in ([] if prebuilt else usual_emulators())]
    return Node(
        name=name,
        slots=usable_cores(),
        memory=usable_memory(),
        devices=tuple(join_twins(devices, os.environ)),
        software=software,
        notes=tuple(notes),
        confinement=str(pool.protection),
    )


def probe_this_machine() -> Node:
    """For a process that is not a worker."""
    with closing(ChildPool()) as pool:
        return probe_node(pool, Watchdog())


def _installed_software() -> dict[str, str]:
    toolchain = installed_toolchain()
    return {toolchain_software(toolchain.version): toolchain.fingerprint} | installed_frontends()


def _list(kind: str, pool: ChildPool, watchdog: Watchdog) -> list[Header] | str:
    """A driver's devices as a job's children see them, or why it has none.

    An unconfined child asks first. At its first use after a boot, NVIDIA's driver loads a kernel
    module and makes device files through a setuid program, which a confined child cannot run.
    """
    listed = _ask_driver(kind, ChildKind(RUNNER, wakes_a_driver=True), pool, watchdog)
    if isinstance(listed, str) or not pool.protection.is_on:
        return listed
    listed = _ask_driver(kind, ChildKind(RUNNER), pool, watchdog)
    if isinstance(listed, str):
        advice = "Give the folder of its files to --allow read:FOLDER"
        return f"the driver works only unconfined ({listed}). {advice}"
    return listed


def _ask_driver(
    kind: str, child_kind: ChildKind, pool: ChildPool, watchdog: Watchdog
) -> list[Header] | str:
    child_limits = ChildLimits("The driver", _DRIVER_PATIENCE, "", 8 << 30, threading.Event())
    child = pool.take(child_kind)
    try:
        reply, _ = child.ask(
            {"op": "devices", "driver": _DRIVERS[kind]}, (), child_limits, watchdog
        )
    except TaskFailedError as error:
        return error.failure.message.removesuffix(".")
    finally:
        child.discard()
    return reply.get("devices") or runtime_problem(reply.get("error", "the driver has no device"))


def _cpu_devices(node: str, prebuilt: PrebuiltSoftware | None) -> list[Device]:
    host = prebuilt.cpu() if prebuilt else _resolve_cpu("host")
    has = set(host.features)
    implied = has if prebuilt else set(_resolve_cpu(host.arch).features)
    changes = [f"+{name}" for name in sorted(has - implied)]
    changes += [f"-{name}" for name in sorted(implied - has)]
    cpu = Device(
        id=f"{node}/cpu",
        kind="cpu",
        name=cpu_name(),
        arch=host.arch,
        uri="local-task",
        physical="cpu",
        facts={"machine": host.machine, "feature_changes": ",".join(changes)},
        features=frozenset(has),
    )
    vmvx = cpu.replace(id=f"{node}/vmvx", kind="vmvx", arch="vmvx", facts={}, features=frozenset())
    return [cpu, vmvx]


def _resolve_cpu(name: str) -> CodeTarget:
    """Ask the compiler, so that names and features are in its own words."""
    cpu = BACKENDS["cpu"]
    flags = [*cpu.device_flags, f"{cpu.arch_flag}={name}", "--compile-to=preprocessing"]
    resolved = subprocess.run(
        [installed_toolchain().compiler, "-", *flags],
        input=EMPTY_PROGRAM,
        env=child_environment(),
        capture_output=True,
        text=True,
        check=True,
    )
    return next(code_in(resolved.stdout))
