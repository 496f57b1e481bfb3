"""Settle what to compile for: the best that the compiler knows and the device's driver loads."""

from collections.abc import Iterator
from dataclasses import dataclass

from ireefleet_jobs import nvidia
from ireefleet_jobs.answers import Probed
from ireefleet_jobs.devices import Code, Device, KnownArch, Needs
from ireefleet_jobs.faults import Failure
from ireefleet_jobs.planning.flow import Find, Flow, Found
from ireefleet_jobs.planning.pair import Pair
from ireefleet_jobs.planning.verdicts import Draft
from ireefleet_jobs.targets import Aim
from ireefleet_jobs.tasks import Done, ProbeRequest


@dataclass(frozen=True)
class Architecture:
    draft: Draft
    """With the architecture, and a warning wherever that is not what was asked for."""
    flags: tuple[str, ...] = ()
    doubt: str = ""
    """What to say first if the compiler then fails."""
    failure: Failure | None = None


def settle_architecture(
    pair: Pair, draft: Draft, aim: Aim, device: Device | None
) -> Flow[Architecture]:
    known, candidates = None, aim.candidates(device)
    if candidates:
        request = ProbeRequest(software=pair.compiler, kind=aim.backend.kind, candidates=candidates)
        done: Done[Probed] = yield pair.task(request, candidates[0], pair.compiler_needs)
        if done.answer.failure:
            return Architecture(draft.after(done), failure=done.answer.failure)
        known = done.answer.known
    if known and not device and pair.target.run and not pair.job.bundling:
        device = yield from _with_oldest_driver(pair, known)
    flags, arch = aim.compiler_flags(device, known), known.name if known else aim.arch_on(device)
    draft = draft.noting(*_warnings(aim, arch, known, device, flags), arch=arch)
    return Architecture(draft, flags, _doubt(aim, is_unknown=bool(candidates) and not known))


def _with_oldest_driver(pair: Pair, known: KnownArch) -> Flow[Device | None]:
    """Of the GPUs that could run it now. What that one's driver loads, all of theirs do."""
    code = Code(kind=known.code.kind, arch=known.code.arch)
    found: Found = yield Find(Needs(code=code, on=tuple(pair.target.on.items())), timeout=0)
    return min(found.devices, key=nvidia.driver_age, default=None)


def _warnings(
    aim: Aim, arch: str, known: KnownArch | None, device: Device | None, flags: tuple[str, ...]
) -> Iterator[str]:
    if aim.arch and arch != aim.arch:
        yield f"This IREE does not know {aim.arch}, so it was built for {arch}, which runs there."
    if aim.is_host and device and aim.backend.kind == "vulkan" and arch == aim.backend.baseline:
        yield (
            f"IREE has no target for {device.name}, so it was built for {arch}, a profile for "
            "phones. Its times may be far from the device's best. To choose another, state `arch`."
        )
    for flag in aim.backend.driver_flags(known.code, device) if known and device else ():
        assert known
        if flag in flags:
            usual = nvidia.show_ptx(nvidia.ptx_of(known.code))
            yield f"It was built with {flag}, since a GPU's driver is too old for {usual}."


def _doubt(aim: Aim, *, is_unknown: bool) -> str:
    if is_unknown and aim.has_own_arch_flag and not aim.has_unusual_arch:
        return (
            f"This IREE does not know {aim.arch}. In place of {aim.backend.arch_flag}, state "
            f'arch = "{aim.arch}" on the target, which takes the nearest one that it knows.'
        )
    if aim.has_unusual_arch:
        return f"Is '{aim.arch}' an architecture that IREE knows, like {aim.backend.baseline}?"
    return ""
