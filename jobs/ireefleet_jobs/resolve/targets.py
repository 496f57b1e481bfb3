"""From a target or a `reference` as it is written to what is run."""

import math
import posixpath
from collections.abc import Sequence
from itertools import product

from ireefleet_jobs.base.errors import SpecError, at, suggest
from ireefleet_jobs.iree.backends import BACKENDS, CompileTarget
from ireefleet_jobs.iree.flags import FlagTranslator, RunFlags, with_file
from ireefleet_jobs.resolve.context import ResolveContext
from ireefleet_jobs.resolve.job import Files, JobReference, JobTarget, Model
from ireefleet_jobs.resolve.models import resolve_model
from ireefleet_jobs.spec.frontends import FRONTENDS, NUMPY, RECORDED_CALLS, split_source
from ireefleet_jobs.spec.job_spec import Program, Reference, Target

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


def resolve_reference(
    context: ResolveContext, reference: Reference | None, program: Program
) -> JobReference | None:
    if reference is None:
        return None
    with at("reference"):
        if reference.target:
            return JobReference(target=_reference_target(context, reference.target))
        if reference.source:
            return JobReference(source=_other_model(context, reference.source, program))
        return JobReference(function=_function(context, str(reference.function), program))


def _function(context: ResolveContext, spelled: str, program: Program) -> Model:
    path, symbol = split_source(spelled)
    if not symbol and not path.endswith(RECORDED_CALLS):
        raise ValueError("name a function of a Python file, as in ref.py:answer.")
    files = _files_beside(context, path, program) if symbol else {}
    name = context.uploads.lay(path, files, posixpath.dirname(path))
    return Model(frontend=NUMPY, name=name, files=files, symbol=symbol)


def _other_model(context: ResolveContext, source: str, program: Program) -> Model:
    files = _files_beside(context, split_source(source)[0], program)
    model = resolve_model(context, source, files, stated=None)
    if not FRONTENDS[model.frontend].has_framework:
        raise ValueError(
            f"only IREE can run {model.name}, so it is no reference. Name a model from a framework."
        )
    return model.replace(task=program.task)


def _files_beside(context: ResolveContext, path: str, program: Program) -> Files:
    """Lay out the program's further files around a reference, which may need any of them."""
    files: Files = {}
    for each in program.files:
        if each != split_source(program.source)[0]:
            context.uploads.lay(each, files, posixpath.dirname(path))
    return files


def _reference_target(context: ResolveContext, name: str) -> JobTarget:
    """Find a reference's target: one of the job's, or else a kind of device with its defaults."""
    if context.submission.for_bundle:
        raise ValueError("a bundle cannot have a target as its reference. Give `expect` instead.")
    stated = {target.label: target for target in context.submission.spec.target}
    if name not in stated and name not in BACKENDS:
        raise ValueError(f"there is no target '{name}'. {suggest(name, [*stated, *BACKENDS])}")
    target = stated.get(name) or Target(device=name)
    if target.sweep or not target.run:
        raise SpecError(
            f"'{name}' is a sweep or runs nothing, so it has no one answer. Name another."
        )
    return next(iter(resolve_target(context, target)))
