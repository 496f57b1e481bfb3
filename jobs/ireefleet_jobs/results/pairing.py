"""The identity of a case: which results of different jobs stand for the same one."""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from ireefleet_jobs.base.outcomes import FINE, Step
from ireefleet_jobs.results.report import Report, Result

UNNAMED = "case"
"""For a case that has no name of its own, while its function is not known."""

_ONLY_CASES = ("case",)
_Results = Sequence[Result]
_Cases = dict[str | None, list[Result]]


class CaseId(NamedTuple):
    program: str
    target: str
    """With its variant in a sweep."""
    case: str | None


class Pair(NamedTuple):
    before: Result | None
    after: Result | None
    is_spread: bool = False
    """Its case has results on several devices."""


def align(
    jobs: Sequence[_Results], renamed: Sequence[str] = _ONLY_CASES
) -> dict[CaseId, list[_Results]]:
    """Give each case's results in each job: one for each device, or none if the job lacks it.

    `renamed` says which names need not agree: `program`, `stated_column`, or `case` for the only
    case of a program, which is named after its function.
    """
    groups: dict[tuple[str, str], list[_Cases]] = {}
    for index, results in enumerate(jobs):
        for result in results:
            program = "" if "program" in renamed else result.program
            target = "" if "stated_column" in renamed else result.stated_column
            if (program, target) not in groups:
                groups[program, target] = [{} for _ in jobs]
            groups[program, target][index].setdefault(result.case, []).append(result)
    aligned = {}
    for (program, target), sides in groups.items():
        for case, row in _align_cases(sides, "case" in renamed):
            aligned[CaseId(program, target, case)] = row
    return aligned


def pair_results(
    before: _Results, after: _Results, renamed: Sequence[str] = _ONLY_CASES
) -> list[Pair]:
    """Pair results in the later job's order. One that stands for several cases pairs with each."""
    rows = align([after, before], renamed).values()
    return [pair for later, earlier in rows for pair in _pair_devices(earlier, later)]


def pair_reports(before: Report, after: Report) -> list[Pair]:
    """Pair two reports' results. The only program or target of each may differ in its name."""
    if not (before.state.is_finished and after.state.is_finished):
        return pair_results(before.results, after.results, ())
    lone = [
        name
        for name in ("program", "stated_column")
        if all(len(set(map(attrgetter(name), job.results))) == 1 for job in (before, after))
    ]
    return pair_results(before.results, after.results, [*lone, *_ONLY_CASES])


def has_no_case_name(result: Result) -> bool:
    """Say whether a result ended before its program's functions, which name cases, were known."""
    if result.case is None:
        return True
    is_made_up = result.case.startswith(UNNAMED) and re.fullmatch(rf"{UNNAMED}(-\d+)?", result.case)
    has_run = result.artifact and Step(result.step).reaches(Step.VERIFY)
    return bool(is_made_up) and not has_run and result.outcome not in FINE


def _align_cases(
    sides: Sequence[_Cases], may_be_renamed: bool
) -> Iterator[tuple[str | None, list[_Results]]]:
    """Align the cases of one program on one target. A nameless result stands for all it hides."""
    named = [
        {name: results for name, results in side.items() if not has_no_case_name(results[0])}
        for side in sides
    ]
    names = list(dict.fromkeys(name for side in named for name in side))
    if may_be_renamed and all(len(side) <= 1 for side in sides):
        yield next(iter(names), None), [next(iter(side.values()), ()) for side in sides]
        return
    rows: dict[str | None, list[_Results]] = {
        name: [side.get(name, ()) for side in named] for name in names
    }
    for index, side in enumerate(sides):
        unnamed = [name for name in side if name not in named[index]]
        hidden = [name for name in names if name not in named[index]] if unnamed else []
        for place, name in enumerate(hidden):
            rows[name][index] = side[unnamed[min(place, len(unnamed) - 1)]]
        for name in unnamed[len(hidden) :]:
            rows.setdefault(name, [() for _ in sides])[index] = side[name]
    yield from rows.items()


def _pair_devices(before: _Results, after: _Results) -> Iterator[Pair]:
    if len(before) <= 1 and len(after) <= 1:
        yield Pair(before[0] if before else None, after[0] if after else None)
        return
    old, new = list(before), list(after)
    for key in (attrgetter("device_id"), attrgetter("arch"), lambda _: None):
        yield from _take_alike(old, new, key)
    # A result that reached no device stands for all of them.
    old_whole, new_whole = (
        next((each for each in side if not each.device_id), None) for side in (before, after)
    )
    yield from (Pair(result, new_whole, is_spread=True) for result in old)
    yield from (Pair(old_whole, result, is_spread=True) for result in new)


def _take_alike(
    old: list[Result], new: list[Result], key: Callable[[Result], Hashable]
) -> list[Pair]:
    """Pair those that agree in the key, and leave only the others in the lists."""
    waiting: dict[Hashable, list[Result]] = {}
    for result in old:
        waiting.setdefault(key(result), []).append(result)
    pairs, unpaired = [], []
    for result in new:
        if alike := waiting.get(key(result)):
            pairs.append(Pair(alike.pop(0), result, is_spread=True))
        else:
            unpaired.append(result)
    old[:], new[:] = [result for rest in waiting.values() for result in rest], unpaired
    return pairs
