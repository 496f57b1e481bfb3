"""Call a reference that lives in the caller's process, so that its answers travel as a file.

A closure may hold anything, such as a session or a secret, and so is never sent itself.
"""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ireefleet_jobs.resolve.job import JobCall
from ireefleet_jobs.spec.frontends import RECORDED_CALLS
from ireefleet_jobs.tensors.recordings import RecordedCall, write_calls
from ireefleet_jobs.tensors.sources import (
    BareNumber,
    GivenTensor,
    IgnoredOutput,
    NamedBuffer,
    Opener,
    OutputPlace,
)
from ireefleet_jobs.tensors.types import Array

NEEDS_INPUTS = (
    "a function in memory is called here, so each case needs `inputs`. Give those, or name a "
    'function in a file, as "ref.py:function".'
)


def record_calls(
    function: Callable[..., Any], calls: Iterable[JobCall], open: Opener, folder: Path
) -> Path:
    """Call a function with the inputs of each call, and save what it returns."""
    recorded = []
    for call in calls:
        if call.inputs is None:
            raise ValueError(NEEDS_INPUTS)
        names = list(call.inputs) if isinstance(call.inputs, dict) else []
        given = call.inputs.values() if isinstance(call.inputs, dict) else call.inputs
        arrays = [_array_of(each, open) for each in given]
        recorded.append(RecordedCall(arrays, _call(function, names, arrays)))
    path = folder / f"function{RECORDED_CALLS}"
    write_calls(recorded, path)
    return path


def _array_of(tensor: GivenTensor, open: Opener) -> Array:
    if isinstance(tensor, IgnoredOutput | BareNumber):
        raise ValueError('a function in memory needs the type of each input, as in "f32=2".')
    if isinstance(tensor, NamedBuffer | OutputPlace):
        raise ValueError(
            "a function in memory cannot follow buffers and outputs from call to call. Name a "
            'function in a file, as "ref.py:function".'
        )
    return tensor.load(open)


def _call(function: Callable[..., Any], names: Sequence[str], arrays: Sequence[Array]) -> Any:
    """Pass named inputs as keywords where the function has those names, and else in order."""
    copies = [each.copy() for each in arrays]
    keywords, declared = {}, function
    if (torch := sys.modules.get("torch")) and isinstance(function, torch.nn.Module):
        from ireefleet_workers.frontends.torch.exporting import call_with_arrays

        declared = function.forward
        function = partial(call_with_arrays, function)
    with suppress(TypeError, ValueError):
        inspect.signature(declared).bind(**dict(zip(names, copies, strict=True)))
        keywords = dict(zip(names, copies, strict=True))
    try:
        return function(**keywords) if keywords else function(*copies)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        place = f", at {Path(frames[0].filename).name}:{frames[0].lineno}" if frames else ""
        raise ValueError(f"it raises {type(error).__name__}{place}: {error}") from None
