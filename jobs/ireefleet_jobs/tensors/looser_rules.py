"""The looser rules for an output that has lost more to rounding than its element type shows."""

import math
from dataclasses import dataclass

from ireefleet_jobs.tensors.comparison import Bounds, Tolerance, compare_values
from ireefleet_jobs.tensors.numerics import scale_of
from ireefleet_jobs.tensors.signatures import Argument
from ireefleet_jobs.tensors.types import DTYPES, Array

MOST_OFF_BY_A_STEP = 0.1
"""Rounding tips few elements over to the next step. A fault moves most."""
DEEP_RTOL, MOST_DEEP_OUTLIERS = 1e-3, 0.001
"""In whisper-tiny, PyTorch's own f32 is half of f32's tolerance away from its f64."""


@dataclass(frozen=True)
class LooserRule:
    rtol: float
    atol: float | None
    """None where it follows the expected values."""
    reason: str
    most_inexact: float = 1.0
    """The share of elements that may need this rule."""

    def allows(self, got: Array, want: Array, inexact: int) -> bool:
        """`inexact` is the number of elements that break the usual rule."""
        if inexact > math.ceil(self.most_inexact * want.size):
            return False
        atol = self.rtol * scale_of(want) if self.atol is None else self.atol
        return compare_values(got, want, Bounds(self.rtol, atol)) is None


def looser_rules(output: Argument, tolerance: Tolerance) -> list[LooserRule]:
    """The rules of which any one may pass this output. A case that states a tolerance has none."""
    if not tolerance.is_default:
        return []
    rules = []
    if output.step:
        reason = (
            f"only within one step of {output.step:.3g}: the model quantizes it, and a value "
            "near the middle of two steps may round either way"
        )
        rules.append(LooserRule(0, output.step * 1.001, reason, MOST_OFF_BY_A_STEP))
    elif narrow := output.computed_in:
        reason = f"only at the tolerance of {narrow}, since the model computes it in {narrow}"
        rules.append(LooserRule(DTYPES[narrow].rtol, None, reason))
    elif output.is_deep:
        reason = (
            f"except in a few elements, which are within rtol {DEEP_RTOL}: rounding builds up "
            "over a network's layers"
        )
        rules.append(LooserRule(DEEP_RTOL, None, reason, MOST_DEEP_OUTLIERS))
    if leeway := output.leeway:
        reason = (
            f"only within {leeway.atol:.3g}: the reference itself moves about as far when the "
            "last bits of its inputs change"
        )
        rtol = output.type.dtype.rtol if output.type else 0
        rules.append(LooserRule(rtol, leeway.atol, reason, leeway.most_inexact))
    return rules
