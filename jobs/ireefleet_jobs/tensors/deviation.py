"""How far a tensor is from the right one, as a number that can be compared and plotted."""

from collections.abc import Mapping

from ireefleet_jobs.base.value import Value
from ireefleet_jobs.tensors.comparison import (
    Bounds,
    Tolerance,
    bounds_for,
    excess_of,
    precision_of,
)
from ireefleet_jobs.tensors.judging import OutputChecker
from ireefleet_jobs.tensors.lazy import np
from ireefleet_jobs.tensors.numerics import in_chunks, scale_of
from ireefleet_jobs.tensors.signatures import Argument
from ireefleet_jobs.tensors.types import Array, dtype_of

UNBOUNDED = 1e30
"""The error of a NaN, an infinity or a wrong shape. JSON has no infinity."""


class Deviation(Value):
    problem: str
    """In words. Empty if the tensor is within its tolerance."""
    error: float
    """For floats, the least `rtol` with which it would pass; for integers, the least `atol`."""
    is_exact: bool
    scale: float
    """The size of the ordinary right values."""
    rtol: float
    atol: float


def deviation_of(
    got: Array, want: Array, tolerance: Tolerance, conversions: Mapping[str, str]
) -> Deviation:
    checker, dtype = OutputChecker(tolerance, conversions), dtype_of(want.dtype)
    checker.check("", [""], [got], [want], [Argument()])
    bounds = bounds_for(want, tolerance, precision_of(dtype, conversions))
    scale = scale_of(want)
    error = UNBOUNDED
    if got.shape == want.shape:
        error = min(error, _largest_error(got.astype(want.dtype, copy=False), want, scale))
    return Deviation(
        problem=checker.summary().removeprefix(": "),
        error=error,
        is_exact=dtype.is_exact,
        scale=scale,
        rtol=bounds.rtol,
        atol=bounds.atol,
    )


def _largest_error(got: Array, want: Array, scale: float) -> float:
    largest = 0.0
    for got_part, want_part in zip(in_chunks(got), in_chunks(want), strict=True):
        distances = excess_of(got_part, want_part, Bounds(0, 0))
        if not dtype_of(want.dtype).is_exact:
            sizes = np.abs(want_part).astype(np.float64)
            distances = distances / (scale + np.where(np.isfinite(sizes), sizes, 0))
        largest = max(largest, float(distances.max()))
    return largest
