"""What a job was given, in brief, so that two saved reports can tell how their jobs differ."""

from collections.abc import Iterable

from ireefleet_jobs.base.value import Digest, Value, digest_of
from ireefleet_jobs.resolve.job import Job, JobProgram

_OF_A_CASE = {"name", "calls", "tolerance", "reference", "sample"}


class ProgramSetup(Value, extra="allow"):
    """What one program was given. Further digests of earlier releases are kept, but not used."""

    source: Digest
    """Of the contents of its files, whatever their names."""
    checks: Digest = ""
    """Of its inputs, its expected outputs and its tolerances. Empty where that is not known."""
    flags: tuple[str, ...] = ()
    keeps_outputs: bool = False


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
            programs={program.name: _of_program(job, program) for program in job.programs},
            targets={t.label: TargetSetup(flags=t.flags, files=t.files) for t in job.targets},
        )


def _of_program(job: Job, program: JobProgram) -> ProgramSetup:
    weights = (each.digest for each in program.parameters)
    loaded = (_digest([each.stable_json()]) for each in (*program.modules, *program.random_weights))
    files = sorted({*program.model.files.values(), *program.files.values(), *weights, *loaded})
    fields = _OF_A_CASE if program.cases else {"tolerance", "reference"}
    return ProgramSetup(
        source=files[0] if len(files) == 1 else _digest(files),
        checks=_digest(each.stable_json(include=fields) for each in program.cases or (program,)),
        flags=program.flags,
        keeps_outputs=job.for_program(program).keep_outputs,
    )


def _digest(texts: Iterable[str]) -> Digest:
    return digest_of("\n".join(texts).encode())
