"""`dynamic` as a contract: one module for all sizes, or a failure that says what is in the way."""

from collections.abc import Sequence

from ireefleet_jobs.base.errors import suggest
from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.planning.inputs import MOST_RETREATS, varied_axes
from ireefleet_jobs.resolve.job import JobCase
from ireefleet_jobs.spec.job_spec import Dynamic
from ireefleet_jobs.tensors.signatures import Function

_FIXED = "the model fixes its sizes"


def unmet_contract(dynamic: Dynamic, functions: Sequence[Function]) -> Failure | None:
    """Find what an imported model's signatures already rule out."""
    if isinstance(dynamic, dict):
        problem = _problem_with_axes(dynamic, functions)
    elif dynamic and not any(function.is_dynamic for function in functions):
        problem = (
            f"The model fixes all the sizes of {', '.join(map(str, functions[:3]))}, so no module "
            "of it can serve others. Export it with dynamic sizes, or drop `dynamic`. For ONNX, "
            "you can also name the axes to open, as in --dynamic-axes x=0."
        )
    else:
        problem = ""
    return Failure.of(Fault.REFUSED, problem, _FIXED) if problem else None


def _problem_with_axes(named: dict[str, tuple[int, ...]], functions: Sequence[Function]) -> str:
    inputs = [pair for function in functions for pair in enumerate(function.inputs)]
    known = [each.name or str(index) for index, each in inputs]
    for name in named:
        if name not in (*known, *(str(index) for index, _ in inputs)):
            return f"`dynamic` names the input '{name}', which there is not. {suggest(name, known)}"
    for index, argument in inputs:
        for axis in varied_axes(argument, index, named):
            if argument.type and axis >= len(argument.type.shape):
                return f"{argument} has no axis {axis}, counting from 0. Correct `dynamic`."
            if argument.type and argument.type.shape[axis] is not None:
                return (
                    f"The input {argument.name or index} is {argument.type}, so its axis {axis} "
                    "is not open. Export the model with that size dynamic, or correct `dynamic`."
                )
    return ""


def needing_fixed_sizes(failure: Failure) -> Failure:
    """Reword the failure of a model that has been seen to compile once its sizes are pinned."""
    summary = (
        f"{failure.operation or 'An operation'} needs a fixed size: with its sizes pinned, which "
        "`dynamic` forbids, the model compiles."
    )
    advice = (
        "Name fewer axes, as in --dynamic-axes x=0, or drop `dynamic` to get a module for each "
        "case's sizes. `ireefleet explain` finds the operation's place in the model."
    )
    return failure.introduced_by(summary).replace(advice=advice)


def worded_for(case: JobCase, failure: Failure) -> Failure:
    """Reword a reference's refusal, if the case is one of the checks of `dynamic`."""
    if failure.code is not Fault.REFUSED or not case.calls[0].size_check:
        return failure
    return failure.replace(
        summary="The reference gives no answer at the sizes that `dynamic` calls for.",
        advice="If the model needs a fixed size there, export it with that size dynamic, name "
        "fewer axes as in --dynamic-axes x=0, or drop `dynamic`.",
    )


def with_usual_sizes(case: JobCase) -> JobCase | None:
    """Bring a check's sizes nearer to the usual ones. None if it is no check, or cannot be."""
    (call, *_) = case.calls
    if not call.size_check or call.size_check.retreats >= MOST_RETREATS:
        return None
    check = call.size_check.replace(retreats=call.size_check.retreats + 1)
    return case.replace(calls=(call.replace(size_check=check),))
