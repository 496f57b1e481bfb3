"""Keep what a program says of its targets true when those are renamed or dropped."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from ireefleet_jobs.resolve.job import JobProgram
from ireefleet_jobs.spec.job_spec import Program

P = TypeVar("P", Program, JobProgram)
T = TypeVar("T")


def with_targets_renamed(program: P, names_of: Callable[[str], Sequence[str]]) -> P:
    """Rename the targets in every field of a program that goes by their names.

    `names_of` gives the names that a target now has, which are none if it is gone.
    """

    def renamed(by_target: Mapping[str, T]) -> dict[str, T]:
        return {new: value for old, value in by_target.items() for new in names_of(old)}

    program = program.replace(
        targets=tuple(new for old in program.targets for new in names_of(old)),
        xfail=renamed(program.xfail),
        skip=renamed(program.skip),
        golden_times=renamed(program.golden_times),
    )
    if isinstance(program, Program):
        return program.replace(case=tuple(c.replace(xfail=renamed(c.xfail)) for c in program.case))
    return program.replace(cases=tuple(c.replace(xfail=renamed(c.xfail)) for c in program.cases))


def with_only_targets(program: P, names: set[str]) -> P:
    """Drop what a program says of all other targets, since a new one may have such a name."""
    return with_targets_renamed(program, lambda name: [name] if name in names else [])
