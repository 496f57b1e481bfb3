"""From a submission to a job. All that can be refused without running anything is refused here."""

import math
from collections.abc import Sequence

from ireefleet_jobs.base.errors import SpecError, at
from ireefleet_jobs.iree.flags import name_of
from ireefleet_jobs.resolve.context import ResolveContext, require_baselines, require_unique
from ireefleet_jobs.resolve.job import Bundling, Job, JobProgram, JobTarget
from ireefleet_jobs.resolve.programs import resolve_program
from ireefleet_jobs.resolve.targets import resolve_target
from ireefleet_jobs.spec.job_spec import Target

MAX_RESULTS = 250_000


class Resolver(ResolveContext):
    def job(self) -> Job:
        spec = self.submission.spec
        if not spec.program:
            raise SpecError("a job needs a program. Add one with a source.", ("program",))
        variants = [math.prod(map(len, target.sweep)) for target in spec.target] or [1]
        results = sum(len(program.case) or 1 for program in spec.program) * sum(variants)
        if results > MAX_RESULTS:
            raise SpecError(
                f"it makes {results:,} results; the limit is {MAX_RESULTS:,}. Split it."
            )
        targets, programs = list[JobTarget](), []
        for index, target in enumerate(spec.target or (Target(),)):
            with at("target", index):
                targets += resolve_target(self, target)
        names = [target.label for target in spec.target] or ["cpu"]
        require_unique("target", names)
        for index, program in enumerate(spec.program):
            with at("program", index):
                programs.append(resolve_program(self, program, names))
        require_unique("program", [program.name for program in programs])
        require_baselines("target", names, [t.against for t in spec.target])
        require_baselines("program", [p.name for p in programs], [p.against for p in programs])
        if any(t.variant for t in targets) and spec.has_baselines:
            raise SpecError("a job may have `sweep` or `against`, but not both. Split it.")
        _require_compared_flags_to_count(targets, programs)
        job = Job(
            name=spec.name or programs[0].name,
            labels=spec.labels,
            selection=self.submission.selection,
            priority=spec.priority,
            cache=spec.cache,
            import_only=spec.import_only,
            keep_outputs=spec.keep_outputs,
            targets=tuple(targets),
            programs=tuple(programs),
        ).with_comparisons_timed()
        return for_bundle(job, self.toolchain) if self.submission.for_bundle else job


def _require_compared_flags_to_count(
    targets: Sequence[JobTarget], programs: Sequence[JobProgram]
) -> None:
    """A program's flag replaces a target's, which could make compared targets equal unseen."""
    first = {target.name: target for target in reversed(targets)}
    differing = {
        name_of(flag)
        for t in targets
        for flag in set(t.flags) ^ set(first[t.against or t.name].flags)
    }
    for index, program in enumerate(programs):
        if clash := next((flag for flag in program.flags if name_of(flag) in differing), None):
            problem = f"{clash} would replace the very flag that is being compared. Remove it."
            raise SpecError(problem, ("program", index, "flags"))


def for_bundle(job: Job, own_toolchain: str) -> Job:
    """The job's first half, under a name that keeps it out of the whole job's trends."""
    pairs = [(program, target) for _, program, target in job.pairs()]
    if not any(target.run and not job.for_program(p).import_only for p, target in pairs):
        raise SpecError("it runs nothing, so it needs no bundle. Use `ireefleet run`.")
    for program, target in pairs:
        wanted = program.compile_target_for(target)
        if target.run and wanted.backend.kind == "vulkan" and not (wanted.arch or wanted.is_host):
            raise SpecError(
                f"{target.name} needs an architecture in a bundle, since NVIDIA's GPUs give wrong "
                "numbers with Vulkan's default. Name one, as in --target vulkan:sm_80, or for any "
                f"other GPU, vulkan:{wanted.backend.baseline}."
            )
        if wanted.is_host:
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
