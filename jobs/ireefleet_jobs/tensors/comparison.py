"""The tolerance of a case, and whether two tensors agree: element by element, or as a whole."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from ireefleet_jobs.base.value import Value
from ireefleet_jobs.tensors.literals import show_element
from ireefleet_jobs.tensors.numerics import CHUNK, USUAL_SCALE_LIMIT, excess, in_chunks, scale_of
from ireefleet_jobs.tensors.types import DTYPES, Array, DType

USUAL_TOP_KS = (1, 5)
_BETTER_WHEN_SMALL = ("outliers", "scale")
_STOCK_THRESHOLDS = {"f16": 1e-3, "bf16": 1e-2, "f32": 1e-4, "f64": 1e-4, "rtol": 1e-5}


class Metrics(Value):
    """How close outputs are, or the least that a case accepts. None where one does not apply."""

    cosine: float | None = None
    """The cosine similarity of the worst row, lowered where its length is off."""
    top_k: int | None = None
    """In every row of the last axis, so many largest elements are at the same places."""
    psnr: float | None = None
    """In decibels: the range of the expected values over the error of the worst row."""
    outliers: float | None = None
    """The share of elements that break the elementwise rule."""
    scale: Annotated[float | None, Field(exclude_if=lambda scale: scale is None)] = None
    """The share by which the output as a whole is too large or too small."""

    def as_advice(self) -> str:
        """The `accept` that would hold, of those metrics that are good enough to be of use."""
        held = []
        if (self.scale or 0) > USUAL_SCALE_LIMIT:
            return ""
        if self.cosine is not None and self.cosine >= 0.99:
            held.append(f"cosine = {min(math.floor(self.cosine * 1e5), 99_999) / 1e5:g}")
            held += [f"top_k = {self.top_k}"] if self.top_k else []
        if self.psnr is not None and self.psnr >= 30:
            held.append(f"psnr = {math.floor(self.psnr)}")
        if self.outliers is not None and self.outliers <= 0.01:
            held.append(f"outliers = {math.ceil(self.outliers * 1e4) / 1e4:g}")
        return f"accept = {{ {', '.join(held)} }}" if held else ""


def worst_of(measured: Sequence[Metrics]) -> Metrics | None:
    """Take each metric from the output that does worst by it."""
    if len(measured) < 2:
        return next(iter(measured), None)
    worst = {}
    for name in Metrics.model_fields:
        values = [value for each in measured if (value := getattr(each, name)) is not None]
        worst[name] = (max if name in _BETTER_WHEN_SMALL else min)(values, default=None)
    return Metrics(**worst)


class Tolerance(Value):
    """What a case states. None means the default for the element type."""

    rtol: float | None = None
    atol: float | None = None
    thresholds: dict[str, float] | None = None
    """If set, the defaults are those of `iree-run-module`, as changed by these run flags."""
    accept: Metrics | None = None
    """What must hold in place of the elementwise rule."""
    nan_fails: bool = False
    """A NaN is wrong even where one is expected."""

    is_old_tool: bool = False
    """With the thresholds of that tool before 3.12, which has none for `rtol` and bf16."""

    @property
    def is_default(self) -> bool:
        return (self.rtol, self.atol, self.thresholds, self.accept) == (None,) * 4

    def under(self, thresholds: dict[str, float] | None, *, is_old_tool: bool) -> "Tolerance":
        """Add a target's thresholds, which the case's own replace, and its release's rules."""
        if thresholds is None and self.thresholds is None:
            return self
        return self.replace(
            thresholds=(thresholds or {}) | (self.thresholds or {}),
            is_old_tool=is_old_tool and self.rtol is None and self.atol is None,
        )


@dataclass(frozen=True)
class Bounds:
    """Elements agree when `|got − want| ≤ atol + rtol·|want|`."""

    rtol: float
    atol: float
    equal_nan: bool = True


@dataclass(frozen=True)
class Difference:
    """How the values of two tensors of one type differ."""

    count: int
    total: int
    index: tuple[int, ...]
    """Of the element that is furthest beyond its tolerance."""
    got: str
    want: str
    bounds: Bounds

    def __str__(self) -> str:
        verb = "differs" if self.count == 1 else "differ"
        rtol, atol = self.bounds.rtol, self.bounds.atol
        allowed = f"rtol {rtol:.3g}, atol {atol:.3g}" if rtol or atol else "must be equal"
        if not self.bounds.equal_nan:
            allowed += "; no NaN is right, since `equal_nan` is false"
        if not self.index:
            return f"got {self.got}, expected {self.want} ({allowed})"
        return (
            f"{self.count:,} of {self.total:,} elements {verb}; the worst is at "
            f"{list(self.index)}: got {self.got}, expected {self.want} ({allowed})"
        )


def precision_of(dtype: DType, conversions: Mapping[str, str]) -> DType:
    """The coarser of an element type and the one that the compiler replaced it by."""
    converted = DTYPES[conversions.get(dtype.name, dtype.name)]
    return max(dtype, converted, key=lambda each: each.rtol)


def bounds_for(want: Array, tolerance: Tolerance, precision: DType) -> Bounds:
    """The bounds for an expected tensor that was computed in the given element type."""
    rtol, atol = stated_bounds(tolerance, precision)
    if atol is None:
        atol = rtol * scale_of(want)
    return Bounds(rtol, atol, equal_nan=not tolerance.nan_fails)


def stated_bounds(tolerance: Tolerance, precision: DType) -> tuple[float, float | None]:
    """`rtol` and `atol`, where None means that it follows the expected values."""
    if precision.is_exact:
        return (0.0, 0.0) if tolerance.atol is None else (tolerance.rtol or 0.0, tolerance.atol)
    rtol, atol = precision.rtol, None
    if tolerance.thresholds is not None:
        stock = _STOCK_THRESHOLDS | tolerance.thresholds
        stock |= {"rtol": 0.0, "bf16": 0.0} if tolerance.is_old_tool else {}
        is_loose = precision.name in stock and not stock.get("exact")
        rtol, atol = (stock["rtol"], stock[precision.name]) if is_loose else (0.0, 0.0)
    return (
        rtol if tolerance.rtol is None else tolerance.rtol,
        atol if tolerance.atol is None else tolerance.atol,
    )


def compare_values(got: Array, want: Array, bounds: Bounds) -> Difference | None:
    """How two tensors of one shape and type differ, or None if they agree."""
    if bounds.equal_nan and want.size <= CHUNK and got.tobytes() == want.tobytes():
        return None
    count, worst_excess, worst_at = 0, -1.0, 0
    for start, got_part, want_part in zip(
        range(0, want.size, CHUNK), in_chunks(got), in_chunks(want), strict=True
    ):
        beyond = excess_of(got_part, want_part, bounds)
        count += int(np.count_nonzero(beyond > 0))
        if (most := float(beyond.max())) > worst_excess:
            worst_excess, worst_at = most, start + int(beyond.argmax())
    if not count:
        return None
    index = tuple(int(i) for i in np.unravel_index(worst_at, want.shape))
    return Difference(
        count, want.size, index, show_element(got[index]), show_element(want[index]), bounds
    )


def excess_of(got: Array, want: Array, bounds: Bounds) -> Array:
    """How far beyond its tolerance each element is; zero or less where it agrees."""
    return excess(got, want, bounds.rtol, bounds.atol, bounds.equal_nan)


def is_all(value: object, want: Array, bounds: Bounds) -> bool:
    """Whether a tensor that holds only this value would pass for the expected one."""
    everywhere = np.broadcast_to(np.array(value, want.dtype), want.shape)
    return compare_values(everywhere, want, bounds) is None


def zeros_would_pass(want: Array, bounds: Bounds) -> bool:
    if want.size and abs(complex(want.flat[0])) * (1 - bounds.rtol) > 2 * bounds.atol:
        return False  # As is usual, the first element already tells.
    return want.size > 0 and is_all(0, want, bounds)
