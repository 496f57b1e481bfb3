"""The signature of a model in code, which only the inputs of its cases can give it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from ireefleet_jobs.base.errors import suggest
from ireefleet_jobs.resolve.job import InputTypes
from ireefleet_jobs.tensors.types import TensorType
from ireefleet_workers.runner.wire import RefusedError

MOST_TRIED_ELEMENTS = 1 << 26
"""Of the inputs on which a trace is held against its model."""
TRACING_ADVICE = "It is traced with the inputs of all its cases: check those, and that code."
CommonTypes = tuple[TensorType | None, ...] | dict[str, TensorType | None]
Axes = set[tuple[int, int]]
"""Each is the index of an input, and one of its axes."""
T = TypeVar("T")


def in_order(types: tuple[T, ...] | dict[str, T]) -> tuple[T, ...]:
    return tuple(types.values()) if isinstance(types, dict) else types


def in_the_form_of(call: InputTypes, types: Iterable[TensorType]) -> InputTypes:
    """Give other types the names of a call's inputs, if those have names."""
    return dict(zip(call, types, strict=True)) if isinstance(call, dict) else tuple(types)


def open_in(types: Sequence[TensorType | None]) -> Axes:
    shapes = (each.shape if each else () for each in types)
    return {
        (i, axis) for i, shape in enumerate(shapes) for axis, n in enumerate(shape) if n is None
    }


def named_axes(table: Mapping[str, Sequence[int]], names: Sequence[str], call: InputTypes) -> Axes:
    """Read the table of `dynamic`, whose keys are the inputs' names or their places."""
    places = {str(index): index for index in range(len(names))}
    places |= {name: index for index, name in enumerate(names)}
    axes: Axes = set()
    for name, own in table.items():
        if name not in places:
            advice = suggest(name, names)
            raise RefusedError(f"`dynamic` names the input '{name}', which there is not. {advice}")
        if max(own) >= len((type := in_order(call)[places[name]]).shape):
            raise RefusedError(
                f"{name} is {type}, so it has no axis {max(own)}. Correct `dynamic`."
            )
        axes |= {(places[name], axis) for axis in own}
    return axes


def require_inputs(calls: Sequence[InputTypes]) -> Sequence[InputTypes]:
    if not calls:
        raise RefusedError(
            "The model has no shapes until it is called. Give it `inputs` (--input), such as "
            "1x3xf32=random.",
            cause="it needs inputs",
        )
    return calls


def common_types(calls: Sequence[InputTypes]) -> CommonTypes:
    """Find for each input the type that admits every call, or None if there is no such type."""
    forms = {tuple(each) if isinstance(each, dict) else len(each) for each in calls}
    if len(forms) > 1:
        raise RefusedError(
            "The cases pass different inputs, or some by name and some in order. Pass the same "
            "ones in each, or give those cases a program of their own."
        )
    by_input = zip(*map(in_order, calls), strict=True)
    common = tuple(map(_common_type, by_input))
    return dict(zip(calls[0], common, strict=True)) if isinstance(calls[0], dict) else common


def _common_type(types: Sequence[TensorType]) -> TensorType | None:
    if len({(len(each.shape), each.dtype) for each in types}) > 1:
        return None
    axes = zip(*(each.shape for each in types), strict=True)
    return TensorType(tuple(a[0] if len(set(a)) == 1 else None for a in axes), types[0].dtype)
