"""From a `reference` as it is written to the function or the target that it names."""

import posixpath

from ireefleet_jobs.base.errors import SpecError, at, suggest
from ireefleet_jobs.iree.backends import BACKENDS
from ireefleet_jobs.resolve.context import ResolveContext
from ireefleet_jobs.resolve.job import Files, JobReference, JobTarget, Model
from ireefleet_jobs.resolve.targets import resolve_target
from ireefleet_jobs.spec.frontends import NUMPY, split_source
from ireefleet_jobs.spec.job_spec import Program, Reference, Target


def resolve_reference(
    context: ResolveContext, reference: Reference | None, program: Program
) -> JobReference | None:
    if reference is None:
        return None
    with at("reference"):
        if reference.target:
            return JobReference(target=_target(context, reference.target))
        return JobReference(function=_function(context, str(reference.function), program))


def _function(context: ResolveContext, spelled: str, program: Program) -> Model:
    path, symbol = split_source(spelled)
    if not symbol:
        raise ValueError("name a function of a Python file, as in ref.py:answer.")
    files: Files = {}
    beside = posixpath.dirname(path)
    for each in program.files:
        if each != split_source(program.source)[0]:
            context.uploads.lay(each, files, beside)
    name = context.uploads.lay(path, files, beside)
    return Model(frontend=NUMPY, name=name, files=files, symbol=symbol)


def _target(context: ResolveContext, name: str) -> JobTarget:
    """One of the job's own, or else a kind of device with its defaults."""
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
