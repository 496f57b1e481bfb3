"""The looser rules for an output that has lost more to rounding than its element type shows."""

from dataclasses import dataclass

from ireefleet_jobs.tensors.comparison import Bounds, Tolerance, bounds_for, compare_values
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

    @staticmethod
    def of(output: Argument, tolerance: Tolerance) -> "LooserRule | None":
        """Only where the case has left the tolerance to us."""
        if not tolerance.is_default:
            return None
        if output.step:
            reason = (
                f"only within one step of {output.step:.3g}: the model quantizes it, and a value "
                "near the middle of two steps may round either way"
            )
            return LooserRule(0, output.step * 1.001, reason, MOST_OFF_BY_A_STEP)
        if narrow := output.computed_in:
            reason = f"only at the tolerance of {narrow}, since the model computes it in {narrow}"
            return LooserRule(DTYPES[narrow].rtol, None, reason)
        if output.is_deep:
            reason = (
                f"except in a few elements, which are within rtol {DEEP_RTOL}: rounding builds up "
                "over a network's layers"
            )
            return LooserRule(DEEP_RTOL, None, reason, MOST_DEEP_OUTLIERS)
        return None

    def allows(self, got: Array, want: Array, inexact: int) -> bool:
        bounds: Bounds = bounds_for(want, Tolerance(rtol=self.rtol, atol=self.atol), DTYPES["f32"])
        return inexact <= self.most_inexact * want.size and not compare_values(got, want, bounds)
