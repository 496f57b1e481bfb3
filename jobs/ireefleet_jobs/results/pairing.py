"""Which result of one job stands for the same case as which result of another."""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from ireefleet_jobs.base.outcomes import FINE, Step
from ireefleet_jobs.results.report import Result

UNNAMED = "case"
"""For a case that has no name of its own, while its function is not known."""

_Results = Sequence[Result]
_Cases = dict[str | None, list[Result]]


class Pair(NamedTuple):
    before: Result | None
    after: Result | None
    is_spread: bool = False
    """Its case has results on several devices."""


def pair_results(before: _Results, after: _Results) -> list[Pair]:
    """In the later job's order. A result that stands for several cases is in a pair with each."""
    # Where each job has but one program, or one target, the names need not agree.
    by_program, by_column = (
        any(len(set(map(attrgetter(name), side))) > 1 for side in (before, after))
        for name in ("program", "stated_column")
    )
    groups: dict[tuple[str, str], tuple[_Cases, _Cases]] = {}
    for side, results in ((1, after), (0, before)):
        for result in results:
            key = (result.program if by_program else "", result.stated_column if by_column else "")
            groups.setdefault(key, ({}, {}))[side].setdefault(result.case, []).append(result)
    return [
        pair
        for old, new in groups.values()
        for earlier, later in _pair_cases(old, new)
        for pair in _pair_devices(earlier, later)
    ]


def has_no_case_name(result: Result) -> bool:
    """It ended before the program's functions, after which cases are named, were known."""
    if result.case is None:
        return True
    is_made_up = result.case.startswith(UNNAMED) and re.fullmatch(rf"{UNNAMED}(-\d+)?", result.case)
    has_run = result.artifact and Step(result.step).reaches(Step.VERIFY)
    return bool(is_made_up) and not has_run and result.outcome not in FINE


def _pair_cases(old: _Cases, new: _Cases) -> Iterator[tuple[_Results, _Results]]:
    yield from ((old[name], results) for name, results in new.items() if name in old)
    earlier = [results for name, results in old.items() if name not in new]
    later = [results for name, results in new.items() if name not in old]
    if not earlier and not later:
        return
    # A case is named after its program or its function, and so is renamed along with those.
    is_alone = len(old) == len(new) == 1
    stopped = (all(_never_ran(each[0]) for each in side.values()) for side in (old, new) if side)
    is_renamed = is_alone or (len(earlier) == len(old) and any(stopped))
    if is_renamed or any(_lack_names(side) for side in (earlier, later)):
        shared = min(len(earlier), len(later))
        yield from zip(earlier, later, strict=False)
        earlier, later = earlier[shared:], later[shared:]
    # A result with no case at all stands for every case of its program.
    yield from ((results, new.get(None, ())) for results in earlier)
    yield from ((old.get(None, ()), results) for results in later)


def _never_ran(result: Result) -> bool:
    return result.outcome not in FINE and not Step(result.step).reaches(Step.VERIFY)


def _lack_names(cases: Sequence[_Results]) -> bool:
    return bool(cases) and all(has_no_case_name(results[0]) for results in cases)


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
