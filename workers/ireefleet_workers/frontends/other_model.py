"""One model as the reference for another, such as an f32 model for its quantized copy."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ireefleet_jobs.tensors.signatures import Argument, Function
from ireefleet_jobs.tensors.types import Array, dtype_of
from ireefleet_workers.frontends import Frontend, Inside, Reference, Source
from ireefleet_workers.runner.wire import RefusedError


class OtherModel(Reference):
    """Matches inputs and outputs by their names, or else in order, and converts their floats."""

    def __init__(self, frontend: Frontend, source: Source) -> None:
        self._frontend = frontend
        self._source = _saved(frontend, source)
        self._reference = frontend.load_to_check(self._source)
        self.engine = self._reference.engine
        self.warnings = self._reference.warnings
        self.can_look_inside = self._reference.can_look_inside

    def prepare(self, function: Function, inputs: Sequence[Array]) -> Callable[[], list[Array]]:
        own, own_inputs, places = self._matched(function, inputs)
        call = self._reference.prepare(own, own_inputs)
        return lambda: _picked(call(), places, function.outputs)

    def call_in_place(self, function: Function, inputs: Sequence[Array]) -> list[Array]:
        own, own_inputs, places = self._matched(function, inputs)
        outputs = self._reference.call_in_place(own, own_inputs)
        for place, array in zip(
            _places(own.inputs, function.inputs) or (), own_inputs, strict=True
        ):
            inputs[place][...] = array
        return _picked(outputs, places, function.outputs)

    def random_ops(self, function: Function) -> list[str]:
        return self._reference.random_ops(function)

    def look_inside(
        self, function: Function, inputs: Sequence[Array], replaces_nans: bool
    ) -> Inside | None:
        own, own_inputs, places = self._matched(function, inputs)
        if not (inside := self._reference.look_inside(own, own_inputs, replaces_nans)):
            return None
        selections = {
            i: inside.selections[p] for i, p in enumerate(places) if p in inside.selections
        }
        outputs = _picked(inside.outputs, places, function.outputs)
        return replace(inside, outputs=outputs, selections=selections)

    @cached_property
    def _functions(self) -> list[Function]:
        return self._frontend.signatures(self._source)

    def _matched(
        self, function: Function, inputs: Sequence[Array]
    ) -> tuple[Function, list[Array], list[int]]:
        """Give its own function, the inputs for that, and where each wanted output is."""
        own = self._reference.function_like(function, inputs) or self._function_for(function)
        taken = _places(own.inputs, function.inputs)
        places = _places(function.outputs, own.outputs)
        if taken is None or places is None:
            raise RefusedError(
                f"It is {own}, which does not fit {function}.", cause="it is another kind of model"
            )
        return own, _picked(inputs, taken, own.inputs), places

    def _function_for(self, function: Function) -> Function:
        alike = [each for each in self._functions if each.name == function.name] or self._functions
        if len(alike) != 1:
            raise RefusedError(f"It has several functions, and none is called {function.name}.")
        return alike[0]


def _saved(frontend: Frontend, source: Source) -> Source:
    """Have a model that code builds saved first, as its import would."""
    folder = Path(tempfile.mkdtemp())
    if not (name := frontend.save(source, folder)):
        folder.rmdir()
        return source
    return Source(source.model_fields | {"name": Path(name).name, "symbol": ""}, folder)


def _places(wanted: Sequence[Argument], offered: Sequence[Argument]) -> list[int] | None:
    """Find each wanted argument among those on offer."""
    names = [each.name for each in offered]
    if all(each.name and each.name in names for each in wanted):
        return [names.index(each.name) for each in wanted]
    is_partly_named = any(each.name and each.name in names for each in wanted)
    return None if is_partly_named or len(wanted) > len(offered) else list(range(len(wanted)))


def _picked(
    arrays: Sequence[Array], places: Sequence[int], wanted: Sequence[Argument]
) -> list[Array]:
    return [_converted(arrays[place], each) for place, each in zip(places, wanted, strict=True)]


def _converted(array: Array, argument: Argument) -> Array:
    if argument.type is None:
        return array
    own, wanted = dtype_of(array.dtype), argument.type.dtype
    if own.is_exact != wanted.is_exact and "bool" not in (own.kind, wanted.kind):
        raise RefusedError(
            f"One model has {own} and the other {wanted} for {argument.name or 'a tensor'}, and "
            "nothing says how to scale those. Export both with floats as inputs and outputs."
        )
    with np.errstate(over="ignore"):
        return array.astype(wanted.numpy, copy=False)
