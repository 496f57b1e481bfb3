"""Make a failing program as small as it can be: first its operations, and then its flags."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ireefleet_jobs.iree.backends import BACKENDS, Cpu
from ireefleet_jobs.iree.flags import name_of, value_of
from ireefleet_jobs.planning.flow import Flow
from ireefleet_jobs.planning.workflows.explain.delta_debugging import shrink
from ireefleet_jobs.planning.workflows.explain.search import Part, Search
from ireefleet_jobs.planning.workflows.explain.side_by_side import side_by_side
from ireefleet_jobs.planning.workflows.explain.tester import Run, Setup

_NEEDED_ONCE_IT_IS_FIXED = (
    "--iree-hal-target-",
    "--iree-hal-local-target-",
    "--iree-llvmcpu-target-triple",
    "--iree-input-",
    "--iree-parameter-import",
    *(backend.arch_flag for backend in BACKENDS.values() if backend.is_gpu and backend.arch_flag),
)
"""A compile that fails early does so without them too, but could never succeed."""
_ANY_CPU = f"{Cpu.arch_flag}={Cpu.baseline}"
"""It is the default, but the compiler warns at length unless it is stated."""


@dataclass(frozen=True)
class Finding:
    """A part of the program that shows the fault."""

    part: Part
    run: Run
    setup: Setup


def fewest_operations(
    search: Search,
    operations: Sequence[int],
    fails: Callable[[Sequence[int]], Flow[Finding | None]],
    keep: Callable[[Finding], Flow[None]],
) -> Flow[tuple[Sequence[int], Finding] | None]:
    """None if not even all of them fail."""
    start = yield from _first_failing_part(search, operations, fails)
    if not start:
        return None
    operations, best = start
    yield from keep(best)

    def on_smaller(_: Sequence[int], found: Finding) -> Flow[None]:
        nonlocal best
        yield from keep(best := found)

    while True:
        operations = yield from shrink(operations, fails, on_smaller)
        # What they brought along, such as the computing of a shape, may be what really fails.
        brought = search.planner.among(set(best.part.operations) - set(operations))
        if not (brought and (found := (yield from fails(brought)))):
            return operations, best
        yield from on_smaller(operations := brought, found)


def _first_failing_part(
    search: Search,
    operations: Sequence[int],
    fails: Callable[[Sequence[int]], Flow[Finding | None]],
) -> Flow[tuple[Sequence[int], Finding] | None]:
    """The cheapest guesses first: where the diagnostic points, each half, and only then all."""
    rounds: list[list[Sequence[int]]] = []
    if search.suspect is not None and search.suspect in operations:
        near = {search.suspect, *search.planner.feeding(search.suspect)}
        near.update(search.planner.using(search.suspect))
        rounds += [[[search.suspect]], [sorted(near)]]
    if half := len(operations) // 2:
        rounds.append([operations[:half], operations[half:]])
    for guesses in (*rounds, [operations]):
        answers = yield from side_by_side([fails(each) for each in guesses])
        for guess, found in zip(guesses, answers, strict=True):
            if found:
                return guess, found
    return None


def fewest_flags(
    found: Finding, fails: Callable[[Part, Setup], Flow[Finding | None]]
) -> Flow[Finding]:
    flags, best = found.setup.flags, found
    optional = [
        flag
        for flag in flags
        if not name_of(flag).startswith(_NEEDED_ONCE_IT_IS_FIXED) and flag != _ANY_CPU
    ]

    def fails_with(kept: Sequence[str]) -> Flow[Finding | None]:
        chosen = tuple(flag for flag in flags if flag in kept or flag not in optional)
        if value_of(flags, Cpu.arch_flag) and not value_of(chosen, Cpu.arch_flag):
            chosen = (*chosen, _ANY_CPU)
        return (yield from fails(found.part, replace(found.setup, flags=chosen)))

    def on_smaller(_: Sequence[str], smaller: Finding) -> Flow[None]:
        nonlocal best
        best = smaller
        yield from ()

    if optional and (with_none := (yield from fails_with(()))):
        return with_none
    yield from shrink(optional, fails_with, on_smaller)
    return best
