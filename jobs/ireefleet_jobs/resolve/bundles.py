"""What a job must be like for a bundle to carry it."""

from ireefleet_jobs.base.errors import SpecError
from ireefleet_jobs.resolve.job import Bundling, Job


def for_bundle(job: Job, own_toolchain: str) -> Job:
    """The job's first half, under a name that keeps it out of the whole job's trends."""
    pairs = [(program, target) for _, program, target in job.pairs()]
    if not any(target.run and not job.for_program(p).import_only for p, target in pairs):
        raise SpecError("it runs nothing, so it needs no bundle. Use `ireefleet run`.")
    for program, target in pairs:
        if program.compile_target_for(target).is_host:
            raise SpecError(
                f"{target.name} is built for `host`, but a bundle is compiled before its device is "
                "known. Name an architecture, as in --target cuda:sm_90 or --target cpu:znver4."
            )
        if target.emulate:
            raise SpecError(f"{target.name} is emulated, which a bundle cannot do. Use `run`.")
        if target.toolchain != own_toolchain:
            raise SpecError(
                f"{target.name} needs IREE {target.toolchain}, but a bundle carries the installed "
                f"one, {own_toolchain}. Remove `toolchain`, or install that release."
            )
        timed = [program.benchmark, *(case.benchmark for case in program.cases)]
        if any(each and (each.profile or each.dispatches) for each in timed):
            raise SpecError(f"{program.name} asks for a profile, which a bundle cannot take.")
    return job.replace(name=f"{job.name} (bundle)", bundling=Bundling.PREPARING)
