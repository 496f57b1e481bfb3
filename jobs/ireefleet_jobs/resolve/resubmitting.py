"""A stored job as it is to run again: on other targets, or with another toolchain."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ireefleet_jobs.base.errors import RequestError, at
from ireefleet_jobs.resolve.context import ResolveContext
from ireefleet_jobs.resolve.job import Job, JobProgram, JobTarget
from ireefleet_jobs.resolve.target_names import with_only_targets
from ireefleet_jobs.resolve.targets import resolve_target
from ireefleet_jobs.spec.job_spec import JobSpec, Target
from ireefleet_jobs.spec.labels import RESUBMIT_OF
from ireefleet_jobs.spec.requests import Resubmission


def resubmitted(job: Job, job_id: str, wanted: Resubmission, context: ResolveContext) -> Job:
    if job.workflow or job.bundling:
        what = f"a job of `{job.workflow.kind}`" if job.workflow else "part of a bundle"
        raise RequestError(f"Job {job_id} is {what}. Run the command that made it again.")
    if wanted.targets:
        with at("target"):
            job = _on_targets(job, wanted.targets, lambda target: _resolved(target, context))
    if wanted.toolchain:
        with at("toolchain"):
            toolchain = context.toolchain_named(wanted.toolchain)
        job = job.replace(targets=tuple(each.with_toolchain(toolchain) for each in job.targets))
    labels = job.labels | {RESUBMIT_OF: job_id} | wanted.labels
    return job.replace(name=wanted.name or job.name, labels=labels)


def _resolved(target: Target, context: ResolveContext) -> list[JobTarget]:
    submission = context.submission.replace(spec=JobSpec(target=(target,), program=()))
    return resolve_target(replace(context, submission=submission), target)


def _on_targets(
    job: Job, names: Sequence[str], resolve: Callable[[Target], list[JobTarget]]
) -> Job:
    """A new target gets every program, and the toolchain of the job's first target."""
    kept = [target for target in job.targets if target.name in names]
    own, new = {target.name for target in kept}, dict[str, JobTarget]()
    for device, _, arch in (name.partition(":") for name in names if name not in own):
        (target,) = resolve(Target(device=device, arch=arch or None))
        if target.name not in own:
            target = target.replace(run=any(each.run for each in job.targets))
            new[target.name] = target.with_toolchain(job.targets[0].whole_toolchain)
    kept = [each if each.against in own else each.replace(against=None) for each in kept]
    programs = (_with_targets(program, own, list(new)) for program in job.programs)
    return job.replace(targets=(*kept, *new.values()), programs=tuple(filter(None, programs)))


def _with_targets(program: JobProgram, own: set[str], new: Sequence[str]) -> JobProgram | None:
    """None if none of the targets that it names is left, and there is no new one."""
    narrowed = with_only_targets(program, own)
    if not program.targets:
        return narrowed
    targets = (*narrowed.targets, *new)
    return narrowed.replace(targets=targets) if targets else None
