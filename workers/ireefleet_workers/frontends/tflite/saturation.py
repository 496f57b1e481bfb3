"""Make the converter's TOSA for QUANTIZE saturate, as LiteRT does.

It is `cast<i8>(cast<i32>(x * (1 / scale)) + zero_point)`, whose last cast wraps around for an `x`
outside the calibrated range. A model's own casts can give the same operations and must go on
wrapping, so only those with the constants of a real QUANTIZE are touched.
"""

import math
from collections.abc import Sequence
from typing import Any

from iree.compiler import ir

from ireefleet_workers.frontends.tflite.flatbuffer import Quantizer

_NARROW = {"i8": (-128, 127), "ui8": (0, 255), "i16": (-32768, 32767)}


def saturate(module: Any, quantizers: Sequence[Quantizer]) -> bool:
    """Whether there was anything to mend."""
    casts = []

    def collect(op: Any) -> Any:
        if op.name == "tosa.cast" and _element(op.result) in _NARROW:
            casts.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(collect)
    mended = [_mend(cast, quantizers) for cast in casts]
    return any(mended)


def _mend(narrowing: Any, quantizers: Sequence[Quantizer]) -> bool:
    rounded, zero_point = _split(narrowing.operands[0], "tosa.add", 0)
    rounding = _maker(rounded, "tosa.cast")
    if rounding is None or _element(scaled := rounding.operands[0]) != "f32":
        return False
    factor = _split(scaled, "tosa.mul", 1)[1]
    if not any(
        each.zero_point == zero_point and math.isclose(each.scale * factor, 1, rel_tol=1e-6)
        for each in quantizers
    ):
        return False
    # While it is still a float, so that a huge value cannot overflow the addition either.
    least, most = _NARROW[_element(narrowing.result)]
    with ir.InsertionPoint(rounding), rounding.location:
        bounds: dict[str, Any] = {
            "min_val": ir.FloatAttr.get_f32(least - zero_point),
            "max_val": ir.FloatAttr.get_f32(most - zero_point),
        }
        clamp = ir.Operation.create("tosa.clamp", [scaled.type], [scaled], bounds)
    rounding.operands[0] = clamp.result
    return True


def _split(value: Any, name: str, neutral: float) -> tuple[Any, float]:
    """`x` and `c` of a value that is `name(x, c)`. The converter folds a neutral `c` away."""
    op = _maker(value, name)
    constant = None if op is None else _maker(op.operands[1], "tosa.const")
    if constant is None or not getattr(constant.attributes["values"], "is_splat", False):
        return value, neutral
    return op.operands[0], constant.attributes["values"].get_splat_value().value


def _maker(value: Any, name: str) -> Any:
    is_made = isinstance(value, ir.OpResult) and value.owner.operation.name == name
    return value.owner.operation if is_made else None


def _element(value: Any) -> str:
    return str(value.type.element_type)
