"""What this machine has, what it lacks, and what to do about that."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Literal

from ireefleet.base.settings import Settings
from ireefleet.client.fleet import Fleet
from ireefleet.store import Store, disks
from ireefleet_jobs.base.errors import FleetError, UnavailableError, WaitTimeoutError
from ireefleet_jobs.base.units import show_size
from ireefleet_jobs.base.value import Value
from ireefleet_jobs.devices.inventory import Device, Health, describe_devices
from ireefleet_jobs.iree.backends import BACKENDS
from ireefleet_jobs.spec.frontends import FRONTENDS, install_command
from ireefleet_jobs.spec.job_spec import Case, JobSpec, Program
from ireefleet_workers.attached.devices import USUAL_EMULATOR, emulator_lack
from ireefleet_workers.base.software import installed_frontends, installed_toolchain
from ireefleet_workers.children.confinement import why_impossible
from ireefleet_workers.machine.probe import probe_this_machine

_DRIVER_ADVICE = {
    "vulkan": "Install a Vulkan driver; with no GPU, Debian's mesa-vulkan-drivers will do.",
    "cuda": "It needs an NVIDIA GPU and its driver.",
    "rocm": "It needs an AMD GPU and ROCm.",
    "metal": "It needs a Mac.",
}
_CHECK_PATIENCE = 60
_DOUBLE = """
func.func @double(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = arith.addf %x, %x : tensor<2xf32>
  return %0 : tensor<2xf32>
}"""


class Diagnosis(Value):
    subject: str
    status: Literal["ok", "missing", "broken"]
    """What is missing limits what can be done; what is broken is there, but does not work."""
    detail: str


def examine(settings: Settings, open_server: Callable[[], Fleet] | None) -> Iterator[Diagnosis]:
    if open_server:
        yield _check("server", lambda: _describe_server(open_server()))
    yield _check("store", lambda: _describe_store(settings))
    toolchain = _check("toolchain", lambda: f"IREE {installed_toolchain().version}")
    yield toolchain
    if toolchain.status == "broken":
        return
    if lack := why_impossible():
        detail = f"{lack} `serve` and `node` start only with --confine off."
        yield Diagnosis(subject="confinement", status="missing", detail=detail)
    else:
        detail = "Landlock can confine the code that `serve` and `node` run"
        yield Diagnosis(subject="confinement", status="ok", detail=detail)
    present = installed_frontends()
    for name in (name for name, frontend in FRONTENDS.items() if frontend.extra):
        if name in present:
            yield Diagnosis(subject=name, status="ok", detail="installed")
        else:
            yield Diagnosis(subject=name, status="missing", detail=install_command(name))
    with ExitStack() as stack:  # Opened within a check, so that a failure is a diagnosis too.
        open_trial = cache(lambda: stack.enter_context(_trial_fleet(settings)))
        yield from _examine_devices(open_trial)
        yield _check("a trial job", lambda: _run_trial_job(open_trial()))


def _examine_devices(open_trial: Callable[[], Fleet]) -> Iterator[Diagnosis]:
    devices = [device for device in probe_this_machine().devices if not device.is_emulated]
    for kind in BACKENDS:
        if of_the_kind := [device for device in devices if device.kind == kind]:
            yield _check(kind, partial(_describe_sound_devices, of_the_kind, open_trial))
        else:
            detail = f"Compiles, but cannot run. {_DRIVER_ADVICE[kind]}"
            yield Diagnosis(subject=kind, status="missing", detail=detail)
    if lack := emulator_lack(USUAL_EMULATOR):
        yield Diagnosis(subject="emulation", status="missing", detail=lack)
    else:
        yield Diagnosis(subject="emulation", status="ok", detail="--emulate runs cpu:aarch64")


def _check(subject: str, describe: Callable[[], str]) -> Diagnosis:
    try:
        return Diagnosis(subject=subject, status="ok", detail=describe())
    except FleetError as error:
        return Diagnosis(subject=subject, status="broken", detail=str(error))


def _describe_server(fleet: Fleet) -> str:
    devices = [device for node in fleet.nodes() for device in node.devices]
    return f"takes this token, and has {describe_devices(devices)}"


def _describe_store(settings: Settings) -> str:
    store = Store.open(settings)
    store.close()
    described = f"{store.database.name}, {show_size(shutil.disk_usage(settings.home).free)} free"
    if store.database.is_sqlite and (mount := disks.network_mount(Path(str(store.database.name)))):
        described += f". It is on {mount[0]}, so it serves one machine. {disks.ADVICE}"
    return described


def _describe_sound_devices(devices: Sequence[Device], open_trial: Callable[[], Fleet]) -> str:
    """GPUs must pass their check. The trial job tries the CPU."""
    if gpus := [device.id for device in devices if BACKENDS[device.kind].is_gpu]:
        fleet = open_trial()
        with suppress(WaitTimeoutError):  # Then it is not healthy either.
            fleet.check(*gpus, timeout=_CHECK_PATIENCE)
        for each in fleet.devices():
            if each.id in gpus and each.health is not Health.HEALTHY:
                why = each.evidence or f"Its check did not end within {_CHECK_PATIENCE} s."
                raise UnavailableError(f"{each.id}: {why}")
    return ", ".join(device.name for device in devices)


@contextmanager
def _trial_fleet(settings: Settings) -> Iterator[Fleet]:
    """One that leaves the user's store as it is."""
    with (
        tempfile.TemporaryDirectory(prefix="ireefleet-") as home,
        Fleet(
            home=home,
            db=f"sqlite:///{home}/fleet.db",
            artifacts=f"{home}/artifacts",
            executor=settings.executor,
            attach=settings.attach,
        ) as fleet,
    ):
        yield fleet


def _run_trial_job(fleet: Fleet) -> str:
    case = Case(inputs=["2xf32=1 2"], expect=["2xf32=2 4"])
    job = fleet.submit(JobSpec(program=(Program(source=_DOUBLE, case=(case,)),)))
    (result,) = job.wait(timeout=120).results
    if not result.as_expected:
        raise UnavailableError(f"{result.outcome} at {result.step}: {result.message}")
    return "compiled, and passed on the CPU"
