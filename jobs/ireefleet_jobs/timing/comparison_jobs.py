"""Jobs that time things against each other, made from jobs that do not."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from ireefleet_jobs.base.errors import RequestError
from ireefleet_jobs.resolve.job import Job, JobProgram, JobTarget
from ireefleet_jobs.resolve.retargeting import with_targets_renamed
from ireefleet_jobs.spec.job_spec import Benchmark, Case, JobSpec, Program, Reference, Target

Named = TypeVar("Named", JobProgram, JobTarget)
Checked = TypeVar("Checked", Program, Case)


def with_versions(spec: JobSpec, versions: Mapping[str, Mapping[str, Any]]) -> JobSpec:
    """Repeat each target for each version of its keys, timed against the first of them.

    A version's `flags` are added to the target's. A target that is a reference stays one, in its
    first version.
    """

    def names(label: str) -> list[str]:
        return [f"{label}@{version}" for version in versions]

    def with_first_as_reference(part: Checked) -> Checked:
        name = part.reference and part.reference.target
        if name not in {target.label for target in spec.target}:
            return part
        return part.replace(reference=Reference(target=names(str(name))[0]))

    targets = []
    for target in spec.target or (Target(),):
        for name, keys in zip(own := names(target.label), versions.values(), strict=True):
            stated = {key: getattr(target, key) for key in target.model_fields_set} | {**keys}
            flags = [*target.flags, *keys.get("flags", ())]
            against = None if name == own[0] else own[0]
            targets.append(Target.of(stated | {"name": name, "flags": flags, "against": against}))
    programs = []
    for program in spec.program:
        renamed = with_first_as_reference(with_targets_renamed(program, names))
        programs.append(renamed.replace(case=tuple(map(with_first_as_reference, renamed.case))))
    return spec.replace(target=tuple(targets), program=tuple(programs))


def compare_jobs(before: Job, after: Job, tag: str, settings: Mapping[str, Any]) -> Job:
    """What two jobs have in common, the later against the earlier, whose names get the tag."""
    runnable = [[t for t in job.targets if t.run and not t.variant] for job in (before, after)]
    targets = _pairs(*runnable)
    programs = _pairs(before.programs, after.programs)
    programs = [pair for pair in programs if any(p.first_benchmark for p in pair)] or programs
    if not targets or not programs:
        raise RequestError(
            "The jobs have no program and target in common that run. Give them the same names, "
            "or for sweeps, compare their recorded times."
        )

    def side(program: JobProgram, own: Sequence[JobTarget], suffix: str, **more: Any) -> JobProgram:
        def changed(benchmark: Benchmark | None) -> Benchmark | None:
            return benchmark and Benchmark.of({**benchmark.model_dump(), **settings})

        names = [t.name for t in own if t.name in (program.targets or [t.name])]
        program = with_targets_renamed(program, lambda name: [name + suffix])
        cases = (case.replace(benchmark=changed(case.benchmark)) for case in program.cases)
        return program.replace(
            name=program.name + suffix,
            targets=tuple(name + suffix for name in names) or ("",),
            benchmark=changed(program.benchmark),
            cases=tuple(cases),
            settings={},
            **more,
        ).ready_to_stream()

    suffix = f"@{tag}"
    (old, new) = zip(*targets, strict=True)
    return Job(
        name=f"{after.name} against {tag}"[-200:],
        priority=after.priority,
        cache=True,
        import_only=False,
        keep_outputs=False,
        targets=(
            *(target.replace(name=target.name + suffix, against=None) for target in old),
            *(later.replace(against=earlier.name + suffix) for earlier, later in targets),
        ),
        programs=tuple(
            each
            for earlier, later in programs
            for each in (
                side(earlier.timed(later.first_benchmark), old, suffix, against=None),
                side(later.timed(earlier.first_benchmark), new, "", against=earlier.name + suffix),
            )
        ),
    )


def _pairs(before: Sequence[Named], after: Sequence[Named]) -> list[tuple[Named, Named]]:
    if len(before) == len(after) == 1:
        return [(before[0], after[0])]
    by_name = {each.name: each for each in before}
    return [(by_name[each.name], each) for each in after if each.name in by_name]
