"""How far a module that computes at half precision may be from its f32 reference.

That follows from how far the framework itself is, when it computes at the same precision.
"""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from ireefleet_jobs.tensors.numerics import root_mean_square_error, scale_of, widen
from ireefleet_jobs.tensors.signatures import Leeway
from ireefleet_jobs.tensors.types import DTYPES, Array
from ireefleet_workers.runner.wire import UnsupportedError

_TIMES_THE_LARGEST, _TIMES_THE_RMS = 4, 2.5
"""IREE rounds in other places than the framework, so its errors are others of a like size."""
_FEW = 256
"""Among fewer elements than this, the framework's largest error may be small by luck."""
_TOO_MUCH = 0.5
"""Of the spread of the values. With such errors allowed, a wrong answer might pass too."""


def loss_at_precision(
    right: Sequence[Array], narrow: Sequence[Array], dtype: str
) -> dict[str, object]:
    """Give the traits that these outputs share, from the same ones at the narrow type."""
    largest = rms = 0.0
    spreads = []
    for want, got in zip(map(widen, right), map(widen, narrow), strict=True):
        is_held = np.abs(want) < float(ml_dtypes.finfo(DTYPES[dtype].numpy).max)
        if not np.isfinite(got[is_held]).all():
            raise UnsupportedError(
                f"PyTorch itself overflows with this model in {dtype}, so no answer of IREE's can "
                f"be judged. Use --dtype {'bf16' if dtype == 'f16' else 'f32'}.",
                cause=f"it overflows in {dtype}",
            )
        want, got = want[is_held], got[is_held]
        if not want.size:
            continue
        last_bit = float(ml_dtypes.finfo(DTYPES[dtype].numpy).eps) * scale_of(want)
        least = last_bit * (2 if want.size < _FEW else 0.25)
        largest = max(largest, least, float(np.abs(got - want).max()))
        rms = max(rms, least, root_mean_square_error(got, want))
        spreads.append(float(want.std()) if want.size >= _FEW else scale_of(want))
    leeway = Leeway(
        atol=_TIMES_THE_LARGEST * largest, most_inexact=1, precision=dtype, rms=_TIMES_THE_RMS * rms
    )
    if spreads and _TIMES_THE_RMS * rms > _TOO_MUCH * float(np.median(spreads)) > 0:
        reason = f"is mostly lost in {dtype}, in PyTorch too. Use a wider --dtype"
        return {"undetermined": reason, "is_inherent": True}
    return {"leeway": leeway}
