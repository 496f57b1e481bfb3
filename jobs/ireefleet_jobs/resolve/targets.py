"""From a target as it is written to its variants as they are run."""

import math
import posixpath
from collections.abc import Sequence
from itertools import product

from ireefleet_jobs.base.errors import SpecError, at
from ireefleet_jobs.iree.flags import with_file
from ireefleet_jobs.iree.run_flags import RunFlags
from ireefleet_jobs.iree.spellings import FlagTranslator
from ireefleet_jobs.iree.targets import CompileTarget
from ireefleet_jobs.resolve.context import ResolveContext
from ireefleet_jobs.resolve.job import (
    Files,
    JobTarget,
)
from ireefleet_jobs.spec.job_spec import Target

MAX_VARIANTS = 256


def resolve_target(context: ResolveContext, target: Target) -> list[JobTarget]:
    if not target.sweep:
        return [_target(context, target)]
    if not 0 < (count := math.prod(map(len, target.sweep))) <= MAX_VARIANTS:
        raise SpecError(
            f"it makes {count:,} variants, and may make 1 to {MAX_VARIANTS}.", ("sweep",)
        )
    variants: dict[str, JobTarget] = {}
    for choice in product(*target.sweep):
        flags = [flag for alternative in choice for flag in alternative]
        # By a file's name alone, so that a variant keeps its name when the project moves.
        shown = (with_file(flag, posixpath.basename) for flag in flags)
        name = ",".join(flag.lstrip("-").removeprefix("iree-") for flag in shown) or "default"
        try:
            variant = _target(context, target.replace(flags=(*target.flags, *flags)))
            if variants.setdefault(name, variant) != variant:
                variants[f"{name}#{len(variants) + 1}"] = variant
        except SpecError as error:
            is_swept = error.place[0] == "flags" and int(error.place[1]) >= len(target.flags)
            raise SpecError(error.problem, ("sweep",) if is_swept else error.place) from None
    return [each.replace(variant=name) for name, each in variants.items()]


def _target(context: ResolveContext, target: Target) -> JobTarget:
    files: Files = {}
    spellings = FlagTranslator()
    device = spellings.device(target.device)
    flags = context.flags(target.flags, spellings, files, beside=None)
    with at("toolchain"):
        toolchain = context.toolchain_named(target.toolchain)
    with at("run_flags"):
        running = RunFlags.parse(target.run_flags)
        if running.device:
            device = spellings.device(running.device)
            _require_runnable(device, flags)
    return JobTarget(
        name=target.label,
        device=device,
        arch=target.arch,
        flags=flags,
        stock=target.stock,
        thresholds=running.thresholds if target.stock or running.thresholds else None,
        files=files,
        on=target.on,
        compile_on=target.compile_on,
        spread=target.spread,
        run=target.run,
        toolchain=toolchain.name,
        wheels=toolchain.wheels,
        build=toolchain.build,
        emulate=target.emulate,
        against=target.against,
        driver=spellings.driver,
        warnings=tuple(spellings.warnings),
        implied=not context.submission.spec.target,
    )


def _require_runnable(device: str, flags: Sequence[str]) -> None:
    built_for = CompileTarget.of(device, None, flags).backend.kind
    if built_for != device and (built_for, device) != ("vmvx", "cpu"):
        raise ValueError(
            f"--device is {device}, but the flags compile for {built_for}. Change one."
        )
