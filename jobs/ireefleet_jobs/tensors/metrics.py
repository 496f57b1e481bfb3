"""How alike two tensors are as a whole: the questions to ask of a quantized or narrow network."""

import math
from collections.abc import Iterator, Sequence

from ireefleet_jobs.base.value import Value
from ireefleet_jobs.tensors.lazy import np
from ireefleet_jobs.tensors.types import Array

_CHUNK = 1 << 20
_USUAL_TOP_KS = (1, 5)
_HIGHEST_PSNR = 300.0
"""That of equal tensors is infinite, which JSON cannot hold."""


class Metrics(Value):
    """As measured, or as the least that a case accepts. None where one does not apply."""

    cosine: float | None = None
    """Of the angle between the two, each taken as one vector."""
    top_k: int | None = None
    """In every row of the last axis, so many largest elements are at the same places."""
    psnr: float | None = None
    """In decibels: the largest expected magnitude over the root mean square of the error."""
    outliers: float | None = None
    """The share of elements that break the elementwise rule."""

    def unmet(self, wanted: "Metrics") -> list[str]:
        """In words, each of the wanted ones that applies and does not hold."""
        problems = []
        for name, limit in wanted:
            if limit is None or (value := getattr(self, name)) is None:
                continue
            if name == "top_k" and value != limit:
                problems.append(f"the top {limit} are not the same in every row")
            elif name == "outliers" and value > limit:
                problems.append(f"the share of outliers is {value:.3g}, above {limit:g}")
            elif name in ("cosine", "psnr") and value < limit:
                problems.append(f"{name} is {value:.7g}, below {limit:.7g}")
        return problems

    def can_judge(self, wanted: "Metrics") -> bool:
        return any(None not in (limit, getattr(self, name)) for name, limit in wanted)

    def as_advice(self) -> str:
        """The `accept` that would hold, of those metrics that are good enough to be of use."""
        held = []
        if (self.psnr or 0) < 20 and (self.outliers or 0) > 0.01:  # Cosine does not see a scale.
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
    """Each metric of the output that does worst by it."""
    if len(measured) < 2:
        return next(iter(measured), None)
    worst = {}
    for name in Metrics.model_fields:
        values = [value for each in measured if (value := getattr(each, name)) is not None]
        worst[name] = (max if name == "outliers" else min)(values, default=None)
    return Metrics(**worst)


def measure(got: Array, want: Array, outliers: int, top_k: int | None = None) -> Metrics | None:
    """Of two tensors of one type. None where no metric may excuse a difference.

    That is so for a NaN, for an infinity on one side only, and where either is all zeros.
    `top_k` is the one to try. Without it, the usual ones are.
    """
    with np.errstate(all="ignore"):
        sums = _sums(got, want)
    if sums is None:
        return None
    count, peak, product, got_squares, want_squares, error_squares = sums
    share = outliers / want.size
    psnr = 20 * math.log10(peak) - 10 * math.log10(error_squares / count or math.ulp(0))
    if count < 2:  # The cosine of one number says nothing but its sign.
        return Metrics(psnr=min(psnr, _HIGHEST_PSNR), outliers=share)
    cosine = product / (math.sqrt(got_squares) * math.sqrt(want_squares)) if error_squares else 1
    tried = [k for k in ((top_k,) if top_k else _USUAL_TOP_KS) if k < want.shape[-1]]
    agreeing = (k for k in reversed(tried) if not error_squares or _same_top(got, want, k))
    return Metrics(
        cosine=max(-1, min(cosine, 1)),
        top_k=next(agreeing, 0) if tried and want.dtype.kind not in "bc" else None,
        psnr=min(psnr, _HIGHEST_PSNR),
        outliers=share,
    )


def _sums(got: Array, want: Array) -> tuple[int, float, float, float, float, float] | None:
    """Over the finite elements: their count, the peak, and four inner products."""
    count, peak, sums = 0, 0.0, [0.0] * 4
    for a, b in _wide_chunks(got.reshape(-1), want.reshape(-1), _CHUNK):
        if not (finite := np.isfinite(a) & np.isfinite(b)).all():
            if (a[~finite] != b[~finite]).any():  # Equal infinities are a mask's, and are left out.
                return None
            a, b = a[finite], b[finite]
        count, peak = count + b.size, max(peak, float(np.abs(b).max(initial=0)))
        error = a - b
        pairs = ((a, b), (a, a), (b, b), (error, error))
        sums = [
            so_far + float(np.einsum("i,i", x.conj(), y).real)
            for so_far, (x, y) in zip(sums, pairs, strict=True)
        ]
    if not (sums[1] and sums[2] and all(map(math.isfinite, sums))):
        return None
    return count, peak, sums[0], sums[1], sums[2], sums[3]


def _same_top(got: Array, want: Array, k: int) -> bool:
    """Expected values that tie for the last place may stand in for each other."""
    length = want.shape[-1]
    rows = max(1, _CHUNK // length)
    for a, b in _wide_chunks(got.reshape(-1, length), want.reshape(-1, length), rows):
        is_chosen, last = a >= np.partition(a, -k)[:, -k, None], np.partition(b, -k)[:, -k, None]
        if (is_chosen & (b < last)).any() or (~is_chosen & (b > last)).any():
            return False
    return True


def _wide_chunks(got: Array, want: Array, step: int) -> Iterator[tuple[Array, Array]]:
    wide = np.complex128 if want.dtype.kind == "c" else np.float64
    for start in range(0, len(want), step):
        yield got[start : start + step].astype(wide), want[start : start + step].astype(wide)
