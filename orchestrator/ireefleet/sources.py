"""From what a user hands over (job files, models, specs) to one checked submission."""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

from ireefleet.packing import Packer
from ireefleet_jobs import jobfile
from ireefleet_jobs.errors import RequestError, SpecError
from ireefleet_jobs.jobfile import JobFile
from ireefleet_jobs.resolve import Resolver
from ireefleet_jobs.spec import JobSpec, Limits, Program, Submission, Target
from ireefleet_workers.software import installed_toolchain, known_flags

Source = JobSpec | str | os.PathLike[str]
Adjust = Callable[[JobSpec], JobSpec]


def is_job_file(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and str(source).lower().endswith(jobfile.SUFFIXES)


def prepare(
    sources: Sequence[Source],
    packer: Packer,
    adjust: Adjust | None = None,
    *,
    check_flags: bool = True,
) -> Submission:
    """Each source is checked by itself, so that a problem is placed in its own file.

    Flags are left to a server, whose toolchain may not be this machine's.
    """
    specs = []
    for source in sources:
        file = JobFile.read(Path(str(source))) if is_job_file(source) else None
        if file:
            spec = file.spec()
        else:
            spec = (
                source
                if isinstance(source, JobSpec)
                else JobSpec(program=(Program(source=source),))
            )
        with file.locating() if file else nullcontext():
            spec = packer.pack(
                adjust(spec) if adjust else spec, file.path.parent if file else Path()
            )
            submission = Submission(spec=spec, files=packer.files)
            toolchain = installed_toolchain().version if check_flags else ""
            Resolver(
                submission, packer.open, toolchain, 0, known_flags if check_flags else None
            ).job()
        specs.append(spec)
    return Submission(spec=_merge(specs), files=packer.files)


def _merge(specs: Sequence[JobSpec]) -> JobSpec:
    """One job in which each program keeps the targets and the limits of its own spec."""
    if not specs:
        raise RequestError("There is nothing to submit. Give a job file or a model.")
    if len(specs) == 1:
        return specs[0]
    targets: dict[str, Target] = {}
    programs = []
    for spec in specs:
        own = spec.target or (Target(),)
        for target in own:
            if targets.setdefault(target.label, target) != target:
                raise SpecError(
                    f"two sources have different targets called '{target.label}'. Rename one."
                )
        for program in spec.program:
            limits = spec.limits.model_dump(exclude_unset=True)
            limits |= program.limits.model_dump(exclude_unset=True) if program.limits else {}
            names = program.targets or tuple(target.label for target in own)
            programs.append(program.replace(targets=names, limits=Limits(**limits)))
    return specs[0].replace(
        limits=Limits(),
        cache=all(spec.cache for spec in specs),
        target=tuple(targets.values()),
        program=tuple(programs),
    )
