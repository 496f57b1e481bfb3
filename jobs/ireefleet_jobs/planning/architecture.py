"""Settle what to compile for: the best that the compiler knows and the device's driver loads."""

from collections.abc import Iterator
from dataclasses import dataclass

from ireefleet_jobs.base.faults import Failure
from ireefleet_jobs.devices import nvidia
from ireefleet_jobs.devices.inventory import CodeTarget, Device, KnownArch, Needs
from ireefleet_jobs.iree.targets import CompileTarget
from ireefleet_jobs.planning.flow import FindSites, Flow, FoundSites
from ireefleet_jobs.planning.program_on_target import ProgramOnTarget
from ireefleet_jobs.planning.verdicts import PendingResult
from ireefleet_jobs.protocol.steps.probe import Probed, ProbeRequest
from ireefleet_jobs.protocol.tasks import FinishedTask


@dataclass(frozen=True)
class Architecture:
    pending: PendingResult
    """With the architecture, and a warning wherever that is not what was asked for."""
    flags: tuple[str, ...] = ()
    doubt: str = ""
    """What to say first if the compiler then fails."""
    failure: Failure | None = None


def settle_architecture(
    pair: ProgramOnTarget,
    pending: PendingResult,
    wanted: CompileTarget,
    device: Device | None,
) -> Flow[Architecture]:
    known, candidates = None, wanted.candidates(device)
    if candidates:
        request = ProbeRequest(
            software=pair.compiler, kind=wanted.backend.kind, candidates=candidates
        )
        done: FinishedTask[Probed] = yield pair.task(request, candidates[0], pair.compiler_needs)
        if done.answer.failure:
            return Architecture(pending.after(done), failure=done.answer.failure)
        known = done.answer.known
    if known and not device and pair.target.run and not pair.job.bundling:
        device = yield from _with_oldest_driver(pair, known)
    flags, arch = (
        wanted.compiler_flags(device, known),
        known.name if known else wanted.arch_on(device),
    )
    pending = pending.noting(*_warnings(wanted, arch, known, device, flags), arch=arch)
    return Architecture(pending, flags, _doubt(wanted, is_unknown=bool(candidates) and not known))


def _with_oldest_driver(pair: ProgramOnTarget, known: KnownArch) -> Flow[Device | None]:
    """Of the GPUs that could run it now. What that one's driver loads, all of theirs do."""
    code = CodeTarget(kind=known.code.kind, arch=known.code.arch)
    found: FoundSites = yield FindSites(
        Needs(code=code, on=tuple(pair.target.on.items())), timeout=0
    )
    return min(found.devices, key=nvidia.driver_age, default=None)


def _warnings(
    wanted: CompileTarget,
    arch: str,
    known: KnownArch | None,
    device: Device | None,
    flags: tuple[str, ...],
) -> Iterator[str]:
    if wanted.arch and arch != wanted.arch:
        yield (
            f"This IREE does not know {wanted.arch}, so it was built for {arch}, which runs there."
        )
    if (
        wanted.is_host
        and device
        and wanted.backend.kind == "vulkan"
        and arch == wanted.backend.baseline
    ):
        yield (
            f"IREE has no target for {device.name}, so it was built for {arch}, a profile for "
            "phones. Its times may be far from the device's best. To choose another, state `arch`."
        )
    for flag in wanted.backend.driver_flags(known.code, device) if known and device else ():
        assert known
        if flag in flags:
            usual = nvidia.show_ptx(nvidia.ptx_of(known.code))
            yield f"It was built with {flag}, since a GPU's driver is too old for {usual}."


def _doubt(wanted: CompileTarget, *, is_unknown: bool) -> str:
    if is_unknown and wanted.has_own_arch_flag and not wanted.has_unusual_arch:
        return (
            f"This IREE does not know {wanted.arch}. In place of {wanted.backend.arch_flag}, state "
            f'arch = "{wanted.arch}" on the target, which takes the nearest one that it knows.'
        )
    if wanted.has_unusual_arch:
        return (
            f"Is '{wanted.arch}' an architecture that IREE knows, like {wanted.backend.baseline}?"
        )
    return ""
