"""Calls of a function with what it returned, in an `.npz` file, so that a node needs no code."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ireefleet_jobs.base.errors import InputError
from ireefleet_jobs.tensors.types import Array, as_array, dtype_of

_INDEX = "index"


class RecordedCall(NamedTuple):
    inputs: Sequence[Array]
    results: Any
    """An array, or a tuple, a list or a dictionary of them."""

    def has_input(self, array: Array) -> bool:
        """Whether it had this input, in whichever place and element type."""
        same_shape = (each for each in self.inputs if each.shape == array.shape)
        return any(each.astype(array.dtype).tobytes() == array.tobytes() for each in same_shape)


def write_calls(calls: Sequence[RecordedCall], path: Path) -> None:
    arrays: dict[str, Any] = {}

    def stored(value: Any) -> str:
        array = as_array(value)
        try:
            dtype = dtype_of(array.dtype)
        except InputError:
            raise InputError(f"it returns {value!r:.60}, which is no array of numbers.") from None
        name = str(len(arrays))
        arrays[name] = array if dtype.is_native else array.astype(np.float64)
        return name

    def stored_results(results: Any) -> object:
        if isinstance(results, Mapping):
            return {str(key): stored(each) for key, each in results.items()}
        is_numbers = isinstance(results, list) and not any(hasattr(r, "shape") for r in results)
        if isinstance(results, tuple | list) and not is_numbers:
            return list(map(stored, results))
        return [stored(results)]

    index = [[list(map(stored, call.inputs)), stored_results(call.results)] for call in calls]
    arrays[_INDEX] = np.array(json.dumps(index))
    np.savez(path, **arrays)


def read_calls(path: Path) -> list[RecordedCall]:
    with np.load(path, allow_pickle=False) as arrays:
        return [
            RecordedCall(
                [arrays[name] for name in inputs],
                {key: arrays[name] for key, name in results.items()}
                if isinstance(results, dict)
                else tuple(arrays[name] for name in results),
            )
            for inputs, results in json.loads(str(arrays[_INDEX]))
        ]
