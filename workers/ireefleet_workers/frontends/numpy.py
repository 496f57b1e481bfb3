"""A user's own function of numpy arrays, as the reference for a program of any frontend."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ireefleet_jobs.base.errors import InputError
from ireefleet_jobs.base.text import counted
from ireefleet_jobs.tensors.recordings import RecordedCall, read_calls
from ireefleet_jobs.tensors.signatures import Argument, Function
from ireefleet_jobs.tensors.types import Array, as_array, dtype_of
from ireefleet_workers.frontends import Frontend, Reference, Source
from ireefleet_workers.frontends.user_code import named_value, user_code
from ireefleet_workers.runner.wire import RefusedError


class Numpy(Frontend):
    def load(self, source: Source) -> Reference:
        return NumpyReference(source) if source.model.symbol else RecordedReference(source)


class NumpyReference(Reference):
    def __init__(self, source: Source) -> None:
        self._source, self.engine = source, f"numpy {np.__version__}"
        with user_code(source):
            self._function = named_value(source)

    def prepare(self, function: Function, inputs: Sequence[Array]) -> Callable[[], list[Array]]:
        return lambda: self.call_in_place(function, [each.copy() for each in inputs])

    def call_in_place(self, function: Function, inputs: Sequence[Array]) -> list[Array]:
        with user_code(self._source):
            results = _in_order(self._function(*inputs), function)
        return [_as_declared(*pair) for pair in zip(results, function.outputs, strict=True)]


class RecordedReference(Reference):
    """What a function gave in its submitter's process. It knows no other inputs than those."""

    def __init__(self, source: Source) -> None:
        self.engine = "a function in Python"
        self._calls = itertools.cycle(read_calls(source.path))

    def prepare(self, function: Function, inputs: Sequence[Array]) -> Callable[[], list[Array]]:
        recorded: RecordedCall = next(self._calls)

        def call() -> list[Array]:
            if not all(map(recorded.has_input, inputs)):
                raise RefusedError("It was called with other inputs than these.")
            results = _in_order(recorded.results, function)
            return [_as_declared(*pair) for pair in zip(results, function.outputs, strict=True)]

        return call


def _in_order(results: Any, function: Function) -> Sequence[Any]:
    names = [each.name for each in function.outputs]
    if isinstance(results, Mapping):
        if set(results) != set(names):
            keys = ", ".join(map(str, results))
            raise RefusedError(
                f"Its keys ({keys}) are not the outputs of {function}. Return a tuple."
            )
        results = [results[name] for name in names]
    elif results is None:
        results = []
    elif not isinstance(results, tuple) and not (isinstance(results, list) and len(names) > 1):
        results = [results]
    if len(results) != len(names):
        raise RefusedError(
            f"It returns {counted(len(results), 'value')}, which does not fit {function}."
        )
    return list(results)


def _as_declared(result: Any, output: Argument) -> Array:
    """numpy widens freely, and a reference may well compute in more bits on purpose."""
    array = as_array(result)
    try:
        own = dtype_of(array.dtype)
    except InputError:
        raise RefusedError(f"It returns {result!r:.60}, which is no array of numbers.") from None
    if output.type is None:
        return array
    wanted = output.type.dtype
    if own.kind == "complex" and wanted.kind != "complex":
        raise RefusedError(f"It returns complex numbers for an output of {output.type}.")
    with np.errstate(all="ignore"):
        cast = array.astype(wanted.numpy)
    if wanted.is_exact and not wanted.differs_only_in_sign(own) and not np.array_equal(cast, array):
        raise RefusedError(f"It returns values that {output.type} cannot hold. Round or cast them.")
    return cast


FRONTEND = Numpy()
