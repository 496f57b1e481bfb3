"""What a reference's output is like, and from that, whether agreeing with it proves anything."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ireefleet_jobs.base.value import Value
from ireefleet_jobs.tensors.comparison import Tolerance, bounds_for, is_all, stated_bounds
from ireefleet_jobs.tensors.numerics import in_chunks, widen
from ireefleet_jobs.tensors.signatures import Leeway, Selection
from ireefleet_jobs.tensors.types import DTYPES, Array, dtype_of


class Traits(Value):
    """The facts about one expected output that planning needs, since it never reads a tensor."""

    dtype: str
    peak: float | None
    """The largest finite magnitude. None if it has elements, and none of them is finite."""
    has_nan: bool = False
    is_constant: bool = False
    """It is one value repeated, or it stays the same when other random inputs are drawn."""
    undetermined: str = ""
    """Why a sound module need not give this output, as a phrase that follows its name."""
    is_inherent: bool = False
    """No other inputs would determine it."""
    leeway: Leeway | None = None
    is_mostly_lost: bool = False
    """Its leeway at half precision is so wide that only a grossly wrong answer fails."""
    selection: Selection | None = None


@dataclass(frozen=True)
class Doubt:
    """Why a check proves less than it should."""

    reason: str
    is_fatal: bool
    """A wrong answer could pass, so the case may not be called passed."""
    is_of_the_inputs: bool = True


def traits_of(output: Array) -> Traits:
    peaks, has_nan = [], False
    for chunk in in_chunks(output):
        sizes = np.abs(widen(chunk))
        has_nan |= bool(np.isnan(sizes).any())
        if (finite := sizes[np.isfinite(sizes)]).size:
            peaks.append(float(finite.max()))
    dtype = dtype_of(output.dtype)
    is_constant = output.size > 1 and is_all(
        output.flat[0], output, bounds_for(output, Tolerance(), dtype)
    )
    peak = max(peaks, default=None if output.size else 0.0)
    return Traits(dtype=dtype.name, peak=peak, has_nan=has_nan, is_constant=is_constant)


def doubt_about(
    outputs: Mapping[str, Traits], tolerance: Tolerance, *, are_inputs_ours: bool
) -> Doubt | None:
    """The gravest doubt about a case whose reference gave these outputs, by name.

    A user who chose the inputs may well mean an output to be constant, or partly NaN.
    """
    for name, each in outputs.items():
        if each.undetermined:
            reason = f"{name} {each.undetermined}"
            return Doubt(reason, is_fatal=True, is_of_the_inputs=not each.is_inherent)
        if each.is_mostly_lost and tolerance.is_default:
            reason = f"PyTorch itself loses most of {name} at this precision. Use a wider --dtype"
            return Doubt(reason, is_fatal=True, is_of_the_inputs=False)
        if each.peak is None and (each.has_nan or are_inputs_ours):
            return Doubt(f"the reference gives no finite value for {name}", is_fatal=True)
    if not are_inputs_ours:
        return None
    flat = [reason for name in outputs if (reason := _flatness(name, outputs[name], tolerance))]
    if flat:  # One constant beside other outputs, such as a mask or a shape, is usual.
        return Doubt(flat[0], is_fatal=len(flat) == len(outputs))
    for name, each in outputs.items():
        if each.has_nan:
            return Doubt(f"the reference gives NaN for a part of {name}", is_fatal=False)
    return None


def _flatness(name: str, traits: Traits, tolerance: Tolerance) -> str:
    assert traits.peak is not None
    rtol, atol = stated_bounds(tolerance, DTYPES[traits.dtype])
    if traits.peak * (1 - rtol) <= (atol or 0):
        return f"zeros would pass for {name}"
    return f"the reference gives a constant for {name}" if traits.is_constant else ""
