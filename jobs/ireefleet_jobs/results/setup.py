"""What a job was given, in brief, so that two saved reports can tell how their jobs differ."""

from collections.abc import Iterable

from ireefleet_jobs.base.value import Digest, Value, digest_of
from ireefleet_jobs.resolve.job import Job, JobProgram, JobTarget

_OF_A_CASE = {"name", "calls", "tolerance", "reference"}


class ProgramSetup(Value):
    source: Digest
    """Of the contents of its files, whatever their names."""
    cases: Digest
    """Of its inputs, its expected outputs and its tolerances."""
    flags: tuple[str, ...] = ()


class TargetSetup(Value):
    flags: tuple[str, ...] = ()
    files: dict[str, Digest] = {}
    """Those that the flags name."""


class Setup(Value):
    programs: dict[str, ProgramSetup]
    targets: dict[str, TargetSetup]
    """By name, with the variant in a sweep."""

    @staticmethod
    def of(job: Job) -> "Setup":
        return Setup(
            programs={program.name: _of_program(program) for program in job.programs},
            targets={_column(t): TargetSetup(flags=t.flags, files=t.files) for t in job.targets},
        )


def _column(target: JobTarget) -> str:
    return f"{target.name} [{target.variant}]" if target.variant else target.name


def _of_program(program: JobProgram) -> ProgramSetup:
    weights = (each.digest for each in program.parameters)
    files = sorted({*program.model.files.values(), *program.files.values(), *weights})
    return ProgramSetup(
        source=files[0] if len(files) == 1 else _digest(files),
        cases=_digest(e.model_dump_json(include=_OF_A_CASE) for e in program.cases)
        if program.cases
        else _digest([program.model_dump_json(include={"tolerance", "reference"})]),
        flags=program.flags,
    )


def _digest(texts: Iterable[str]) -> Digest:
    return digest_of("\n".join(texts).encode())
