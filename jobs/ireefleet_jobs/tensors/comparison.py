"""Whether actual outputs agree with expected ones, and whether that agreement says much."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ireefleet_jobs.base.value import Value
from ireefleet_jobs.tensors.lazy import np
from ireefleet_jobs.tensors.literals import show_element
from ireefleet_jobs.tensors.metrics import Metrics
from ireefleet_jobs.tensors.types import DTYPES, Array, DType, dtype_of

_CHUNK = 1 << 20
"""Elements compared at a time, so that the wide temporaries of a huge tensor stay small."""
_STOCK_THRESHOLDS = {"f16": 1e-3, "bf16": 1e-2, "f32": 1e-4, "f64": 1e-4, "rtol": 1e-5}


class Tolerance(Value):
    """What a case states. None means the default for the element type."""

    rtol: float | None = None
    atol: float | None = None
    thresholds: dict[str, float] | None = None
    """If set, the defaults are those of `iree-run-module`, as changed by these run flags."""
    accept: Metrics | None = None
    """What must hold in place of the elementwise rule."""

    is_old_tool: bool = False
    """By the rules of that tool before 3.12: no `rtol`, and a NaN passes for any value."""

    @property
    def is_default(self) -> bool:
        return (self.rtol, self.atol, self.thresholds, self.accept) == (None,) * 4

    def under(self, thresholds: dict[str, float] | None, *, is_old_tool: bool) -> "Tolerance":
        """With a target's thresholds, which the case's own replace, and its release's rules."""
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
    return Bounds(rtol, rtol * (root_mean_square(want) or 1.0) if atol is None else atol)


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
    if want.size <= _CHUNK and got.tobytes() == want.tobytes():
        return None
    count, worst_excess, worst_at = 0, -1.0, 0
    for start, got_part, want_part in zip(
        range(0, want.size, _CHUNK), in_chunks(got), in_chunks(want), strict=True
    ):
        excess = excess_of(got_part, want_part, bounds)
        count += int(np.count_nonzero(excess > 0))
        if (most := float(excess.max())) > worst_excess:
            worst_excess, worst_at = most, start + int(excess.argmax())
    if not count:
        return None
    index = tuple(int(i) for i in np.unravel_index(worst_at, want.shape))
    return Difference(
        count, want.size, index, show_element(got[index]), show_element(want[index]), bounds
    )


def excess_of(got: Array, want: Array, bounds: Bounds) -> Array:
    """How far beyond its tolerance each element is; zero or less where it agrees."""
    is_exact = dtype_of(want.dtype).is_exact
    return (_integer_excess if is_exact else _float_excess)(got, want, bounds)


def differs_only_in_nans(got: Array, want: Array, bounds: Bounds) -> bool:
    is_nan = np.isnan(_widen(got)) | np.isnan(_widen(want))
    return compare_values(got[~is_nan], want[~is_nan], bounds) is None


def zeros_would_pass(want: Array, bounds: Bounds) -> bool:
    if want.size and abs(complex(want.flat[0])) * (1 - bounds.rtol) > 2 * bounds.atol:
        return False  # As is usual, the first element already tells.
    zeros = np.broadcast_to(np.zeros((), want.dtype), want.shape)
    return want.size > 0 and compare_values(zeros, want, bounds) is None


def mostly_unchecked(want: Array, bounds: Bounds) -> bool:
    """Whether a few huge values have raised `atol` above most of the others."""
    hidden = nonzero = 0
    for part in in_chunks(want):
        sizes = np.abs(_widen(part))
        nonzero += int(np.count_nonzero(sizes))
        hidden += int(np.count_nonzero((sizes > 0) & (sizes <= bounds.atol)))
    return 2 * hidden > nonzero


def is_one_constant(want: Array, bounds: Bounds) -> bool:
    """Whether a tensor of several elements is, within the bounds, its first one repeated."""
    if want.size < 2:
        return False
    return compare_values(np.broadcast_to(want.flat[0], want.shape), want, bounds) is None


def in_chunks(array: Array) -> Iterator[Array]:
    flat = array.reshape(-1)
    return (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))


def _widen(array: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def root_mean_square(array: Array) -> float:
    """Of the finite values. Scaled first, as the squares of 1e300 and 1e-300 are no floats."""

    if 0 < array.size <= _CHUNK and array.dtype.kind != "c":
        wide = _widen(array).reshape(-1)
        if 1e-100 < (squares := float(np.einsum("i,i", wide, wide))) < 1e100:
            return math.sqrt(squares / array.size)

    def magnitudes() -> Iterator[Array]:
        for part in in_chunks(array):
            sizes = np.abs(_widen(part))
            yield sizes[np.isfinite(sizes)]

    scale = max((float(sizes.max(initial=0)) for sizes in magnitudes()), default=0.0)
    if not scale:
        return 0.0
    count, squares = 0, 0.0
    for sizes in magnitudes():
        count += sizes.size
        squares += float(np.square(sizes / scale).sum())
    return scale * float(np.sqrt(squares / count))


def _integer_excess(got: Array, want: Array, bounds: Bounds) -> Array:
    # Subtracting in wrapping 64-bit integers is exact; floats lose an off-by-one above 2**53.
    if dtype_of(want.dtype).is_packed:
        got, want = got.astype(np.int8), want.astype(np.int8)
    larger, smaller = np.maximum(got, want), np.minimum(got, want)
    distance = (larger.astype(np.uint64) - smaller.astype(np.uint64)).astype(np.float64)
    excess: Array = distance - (bounds.atol + bounds.rtol * np.abs(_widen(want)))
    return excess


def _float_excess(got: Array, want: Array, bounds: Bounds) -> Array:
    got, want = _widen(got), _widen(want)
    with np.errstate(all="ignore"):
        excess = np.abs(got - want) - (bounds.atol + bounds.rtol * np.abs(want))
    finite = np.isfinite(got) & np.isfinite(want) & ~np.isnan(excess)
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    return np.where(same, 0.0, np.where(finite, excess, np.inf))
