"""How alike two tensors are as a whole: the questions to ask of a quantized or narrow network."""

import math
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from ireefleet_jobs.base.value import Value
from ireefleet_jobs.tensors.numerics import USUAL_SCALE_LIMIT

USUAL_TOP_KS = (1, 5)
_BETTER_WHEN_SMALL = ("outliers", "scale")


class Metrics(Value):
    """As measured, or as the least that a case accepts. None where one does not apply."""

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
    """Each metric of the output that does worst by it."""
    if len(measured) < 2:
        return next(iter(measured), None)
    worst = {}
    for name in Metrics.model_fields:
        values = [value for each in measured if (value := getattr(each, name)) is not None]
        worst[name] = (max if name in _BETTER_WHEN_SMALL else min)(values, default=None)
    return Metrics(**worst)
