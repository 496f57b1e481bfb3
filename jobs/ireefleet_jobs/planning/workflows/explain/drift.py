"""Rounding that builds up: tell it from a fault, show where it grows, and suggest a tolerance."""

import math
from collections.abc import Mapping, Sequence

from ireefleet_jobs.planning.flow import Flow
from ireefleet_jobs.planning.workflows.explain import references
from ireefleet_jobs.planning.workflows.explain.judge import PartJudge, worst
from ireefleet_jobs.planning.workflows.explain.pieces import CutPlanner
from ireefleet_jobs.results.explanation import Drift, ErrorPoint
from ireefleet_jobs.tensors.deviation import Deviation

_MOST_POINTS, _MOST_PLACES = 400, 5
_LAST_BIT = 1e-7
_ROOM = 2
"""The suggested tolerance over the error, since other inputs round differently."""


def explain_drift(judge: PartJudge) -> Flow[bool]:
    """Whether rounding explains the result."""
    search, planner = judge.search, judge.search.planner
    outputs, own = planner.graph.outputs, references.own_outputs(search)
    if not search.values.keys() >= set(outputs):
        return False
    found = yield from references.against_the_case(search, own, [search.values[v] for v in outputs])
    whole = judge.static_piece(planner.live).replace(outputs=outputs)
    if any(each.problem for each in (yield from judge.without_rounding([whole], found))):
        return False

    by_operation = yield from _as_they_build_up(judge)
    at_the_end = {
        planner.producers[value]: deviation
        for value, deviation in zip(outputs, found, strict=True)
        if deviation.problem and value in planner.producers
    }
    drift = [
        Drift(**search.described(index).model_dump(exclude={"message"}), error=error)
        for index, error in (_steepest(by_operation) or _errors_of(at_the_end)).items()
    ]
    yield from search.update(
        message=(
            "No operation is at fault: each is right alone and beside its neighbours. Only "
            f"rounding builds up, and {judge.reference.name} strays as far if it rounds otherwise."
        ),
        drift=drift,
        tolerance=_tolerance_for([each for each in found if each.problem]),
        errors=error_points(planner, by_operation) or search.explanation.errors,
    )
    return True


def error_points(planner: CutPlanner, by_operation: Mapping[int, Deviation]) -> list[ErrorPoint]:
    """In a long graph, each point is the worst of a stretch."""
    positions = {index: position for position, index in enumerate(planner.candidates)}
    stretches: dict[int, list[ErrorPoint]] = {}
    for index, each in sorted(by_operation.items()):
        operation, position = planner.operations[index], positions[index]
        point = ErrorPoint(
            position=position,
            name=f"{operation.op} {operation.name}".strip(),
            error=float(f"{each.error:.3g}"),
            is_wrong=bool(each.problem),
        )
        stretches.setdefault(position * _MOST_POINTS // len(positions), []).append(point)
    return [max(points, key=lambda p: (p.is_wrong, p.error)) for points in stretches.values()]


def _as_they_build_up(judge: PartJudge) -> Flow[dict[int, Deviation]]:
    """Of the floats, from one run of the whole program that returns every value."""
    search, planner = judge.search, judge.search.planner
    part = yield from search.cut(
        [judge.static_piece(planner.live, returns_all=True)], is_static=True
    )
    if isinstance(part, str) or (run := (yield from search.run(part))).failure:
        return {}
    deviations = yield from judge.deviations(part, run, allows_rounding=False)
    by_operation: dict[int, list[Deviation]] = {}
    for value, each in zip(part.outputs, deviations, strict=True):
        if not each.is_exact:
            by_operation.setdefault(planner.producers[value], []).append(each.replace(problem=""))
    return {index: worst(each) for index, each in by_operation.items()}


def _errors_of(by_operation: Mapping[int, Deviation]) -> dict[int, float]:
    return {index: each.error for index, each in by_operation.items()}


def _steepest(by_operation: Mapping[int, Deviation]) -> dict[int, float]:
    """The operations that most raise the largest error so far, in order."""
    so_far, growth = _LAST_BIT, {}
    for index, each in sorted(by_operation.items()):
        if each.error > so_far:
            growth[index], so_far = each.error / so_far, each.error
    steepest = sorted(growth, key=lambda index: -growth[index])[:_MOST_PLACES]
    return {index: by_operation[index].error for index in sorted(steepest)}


def _tolerance_for(wrong: Sequence[Deviation]) -> dict[str, float]:
    rtol = max((each.error for each in wrong if not each.is_exact), default=0)
    atol = max(each.error if each.is_exact else rtol * each.scale for each in wrong)
    needed = {"rtol": rtol, "atol": atol}
    return {key: _rounded_up(_ROOM * value) for key, value in needed.items() if value}


def _rounded_up(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value))
    return float(f"{math.ceil(value / power) * power:.1g}")
