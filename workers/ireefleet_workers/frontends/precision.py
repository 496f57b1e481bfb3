"""How far a module that computes at half precision may be from its f32 reference.

That follows from how far the framework itself is, when it computes at the same precision.
"""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from ireefleet_jobs.tensors.numerics import deviation_of_errors, scale_of, widen
from ireefleet_jobs.tensors.signatures import Leeway
from ireefleet_jobs.tensors.types import DTYPES, Array
from ireefleet_workers.runner.wire import UnsupportedError

_TIMES_THE_LARGEST, _TIMES_THE_DEVIATION = 8, 3
"""IREE rounds in more places than the framework. At the worst step of whisper-tiny in f16, a sound
module's errors were 6.3 and 2.7 times the framework's."""
_FEW = 256
"""Among fewer elements than this, the framework's errors may be small by luck."""
_TOO_MUCH = 0.7
"""Of the spread of the values. A constant answer is off by all of that, and might then pass."""


def loss_at_precision(
    right: Sequence[Array], narrow: Sequence[Array], dtype: str
) -> dict[str, object]:
    """Give the traits that outputs of one shape share, from the same ones at the narrow type.

    The largest error is often an offset of all the logits, which changes no token. So the errors'
    standard deviation has a far tighter bound of its own.
    """
    info = ml_dtypes.finfo(DTYPES[dtype].numpy)
    is_few = right[0].size < _FEW
    largest = deviation = 0.0
    spreads = []
    for want, got in zip(map(widen, right), map(widen, narrow), strict=True):
        is_held = np.abs(want) < float(info.max)
        if not np.isfinite(got[is_held]).all():
            raise UnsupportedError(
                f"PyTorch itself overflows with this model in {dtype}, so no answer of IREE's can "
                f"be judged. Use --dtype {'bf16' if dtype == 'f16' else 'f32'}.",
                cause=f"it overflows in {dtype}",
            )
        if is_held.any():
            want, got = want[is_held], got[is_held]
            last_bit = float(info.eps) * scale_of(want)
            largest = max(largest, last_bit * (2 if is_few else 1), float(np.abs(got - want).max()))
            deviation = max(deviation, last_bit / 4, deviation_of_errors(got, want))
            spreads.append(_spread_of_few(want) if is_few else float(want.std()))
    leeway = Leeway(
        atol=_TIMES_THE_LARGEST * largest,
        most_inexact=1,
        precision=dtype,
        deviation=None if is_few else _TIMES_THE_DEVIATION * deviation,
    )
    if spreads and (leeway.deviation or leeway.atol) > _TOO_MUCH * float(np.median(spreads)) > 0:
        return {"leeway": leeway, "is_mostly_lost": True}
    return {"leeway": leeway}


def _spread_of_few(want: Array) -> float:
    """How far off a zero or any other constant would be. Equal values have only their size."""
    scale = scale_of(want)
    return min(scale, float(want.std()) or scale)
