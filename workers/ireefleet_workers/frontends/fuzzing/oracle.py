"""What one node must give, if that is beyond doubt.

It is when onnxruntime and ONNX's own evaluator agree, the result tells inputs apart, nothing has
overflowed, and other rounding in the nodes before it could not change it.
"""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper, inliner
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from ireefleet_jobs.tensors.comparison import Bounds, compare_values
from ireefleet_jobs.tensors.numerics import scale_of
from ireefleet_jobs.tensors.types import Array
from ireefleet_workers.frontends.fuzzing.examples import MOST_ELEMENTS

FINE_RTOL, COARSE_RTOL = 2e-3, 6e-2
"""For a graph without any f16, and for one with. Only a difference beyond these is a mismatch."""
_MARGIN = 8
"""By this factor rounding stays within the tolerance."""
_NOISE = {2: 1e-3, 4: 4e-6, 8: 4e-6}
"""By the size of a float: how far one sound operation may be off. IREE computes f64 as f32."""
_DRIFT = 8
"""By this factor a long sum may be further off."""
_TOUCHY_FORMULA = re.compile("Normalization|Reduce(L|SumSquare)")
"""ONNX defines these by a variance whose two terms can cancel, or by a sum that can overflow."""
_SUMS_SQUARES = re.compile("LRN|Lp|Normalization|Reduce(L2|SumSquare)")
_DISTURBANCES = 4
_MOST_MEMORY = 64 << 20
_SMALLEST, _LARGEST = 1e-2, 1e4
"""For the largest magnitude in a tensor."""


@dataclass(frozen=True)
class Known:
    """A tensor's right values, and what other rounding might have made of them."""

    exact: Array
    evaluated: Array
    """As ONNX's evaluator has them, from the graph's inputs on."""
    disturbed: Sequence[Array]
    is_coarse: bool = False
    """It has been through f16."""

    @staticmethod
    def given(array: Array, random: np.random.Generator) -> "Known":
        """An input is exact, but a node may round it before it compares, as a quantizer does.

        Arithmetic on quarters is mostly exact, so those stay as they are, and can make true ties.
        """
        is_round = array.dtype.kind != "f" or not np.fmod(array, 0.25).any()
        copies = [array] * _DISTURBANCES
        disturbed = copies if is_round else _with_noise(copies, random)
        return Known(array, array, disturbed, array.dtype == np.float16)


def right_results(
    model: Any, inputs: Mapping[str, Known], random: np.random.Generator
) -> list[Known] | None:
    """Run a model of one node, and give its results. None if it is invalid, or leaves any doubt."""
    node, exact = model.graph.node[0], {name: each.exact for name, each in inputs.items()}
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            _require_no_zero_divisor(model, exact)
            session = onnxruntime.InferenceSession(
                model.SerializeToString(), _options(), ["CPUExecutionProvider"]
            )
            results = session.run(None, exact)
            if not all(map(_tells_inputs_apart, results)):
                return None
            disturbed = [
                session.run(None, {name: each.disturbed[n] for name, each in inputs.items()})
                for n in range(_DISTURBANCES)
            ]
            is_touchy = _TOUCHY_FORMULA.search(node.op_type)
            by_formula = [_by_its_formula(model, exact)] if is_touchy else []
            its_own = {name: each.evaluated for name, each in inputs.items()}
            evaluated = list(map(np.asarray, ReferenceEvaluator(model).run(None, its_own)))
    except Exception:  # Their errors share no base class of their own.
        return None
    is_coarse = any(each.is_coarse for each in inputs.values()) or any(
        each.dtype == np.float16 for each in results
    )
    rtol = (COARSE_RTOL if is_coarse else FINE_RTOL) / _MARGIN
    if not all(_agree(each, results, rtol) for each in (evaluated, *disturbed, *by_formula)):
        return None
    if _overflows(model, exact, results) or _writes_twice(node, exact):
        return None
    if _has_doubtful_boxes(node, exact) or _has_large_squares(node, exact):
        return None
    return [
        Known(result, second, _with_noise(others, random), is_coarse)
        for result, second, *others in zip(results, evaluated, *disturbed, strict=True)
    ]


@cache
def _options() -> Any:
    """With little memory: a shape among a node's inputs may ask for an output of gigabytes."""
    arena = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    onnxruntime.create_and_register_allocator(
        onnxruntime.OrtMemoryInfo("Cpu", arena, 0, onnxruntime.OrtMemType.DEFAULT),
        onnxruntime.OrtArenaCfg({"max_mem": _MOST_MEMORY}),
    )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.add_session_config_entry("session.use_env_allocators", "1")
    return options


def _by_its_formula(model: Any, inputs: Mapping[str, Array]) -> Any:
    """Run the formula that defines an operator, with each mean as a long sum may round it.

    The references do better than the formula, but a build that follows it is not at fault.
    """

    class ReduceMean(OpRun):  # type: ignore[misc]
        def _run(self, data: Array, axes: Any = None, keepdims: int = 1, **_: Any) -> tuple[Array]:
            over = None if axes is None else tuple(np.ravel(axes))
            mean = data.mean(over, keepdims=bool(keepdims))
            return (np.asarray(mean * (1 + _DRIFT * _NOISE[data.itemsize]), data.dtype),)

    formula = inliner.inline_selected_functions(
        model, [], exclude=True, inline_schema_functions=True
    )
    return ReferenceEvaluator(formula, new_ops=[ReduceMean]).run(None, dict(inputs))


def _require_no_zero_divisor(model: Any, inputs: Mapping[str, Array]) -> None:
    """With integers, that would end onnxruntime's process."""
    node = model.graph.node[0]
    if node.op_type in ("Div", "Mod") and not inputs[node.input[1]].all():
        raise ZeroDivisionError


def _tells_inputs_apart(result: object) -> bool:
    if not isinstance(result, np.ndarray) or not 0 < result.size <= MOST_ELEMENTS:
        return False
    values = result.astype(np.float64)
    largest = np.abs(values).max()
    is_varied = result.size == 1 or np.ptp(values) > (result.dtype.kind == "f") * largest / 10
    return bool(_SMALLEST <= largest <= _LARGEST and is_varied)


def _agree(others: Any, results: list[Array], rtol: float) -> bool:
    def agrees(other: Array, result: Array) -> bool:
        if (other.shape, other.dtype) != (result.shape, result.dtype):
            return False
        bounds = Bounds(rtol, rtol * scale_of(result)) if result.dtype.kind == "f" else Bounds(0, 0)
        return compare_values(other, result, bounds) is None

    return len(others) == len(results) and all(map(agrees, map(np.asarray, others), results))


def _overflows(model: Any, inputs: Mapping[str, Array], results: list[Array]) -> bool:
    """Whether an integer result would be another with more bits. ONNX leaves overflow open."""
    node, result = model.graph.node[0], results[0]
    if result.dtype.kind == "b":  # Nor does it say what the sum of truth values is.
        return any(each.name == "reduction" for each in node.attribute)
    if result.dtype.kind not in "iu":
        return False
    if node.op_type == "BitShift":
        shifts = inputs[node.input[1]]
        return bool(shifts.min() < 0 or shifts.max() >= 8 * result.itemsize)
    if node.op_type in ("Cast", "CastLike"):
        value = inputs[node.input[0]].astype(np.float64)
        return bool((np.abs(result - value) >= 1).any() or value.min() < np.iinfo(result.dtype).min)
    if node.op_type == "Pow":  # Nor how a power that is no whole number becomes one.
        base, exponent = (inputs[name].astype(np.float64) for name in node.input)
        return not np.array_equal(base**exponent, result)
    if node.op_type.startswith(("Bit", "Q", "DynamicQ")):  # These say what becomes of their bits.
        return False
    wide = {n: a.astype(np.int64) if a.dtype == result.dtype else a for n, a in inputs.items()}
    try:
        with np.errstate(all="ignore"):
            return not np.array_equal(ReferenceEvaluator(model).run(None, wide)[0], result)
    except Exception:
        return True


def _writes_twice(node: Any, inputs: Mapping[str, Array]) -> bool:
    """Whether a scatter with no reduction names a place twice. ONNX does not say which wins."""
    stated = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    if not node.op_type.startswith("Scatter") or stated.get("reduction", b"none") != b"none":
        return False
    shape, indices = inputs[node.input[0]].shape, inputs[node.input[1]]
    if node.op_type == "ScatterND":
        places = indices.reshape(-1, indices.shape[-1]) % shape[: indices.shape[-1]]
        return len(np.unique(places, axis=0)) < len(places)
    axis = stated.get("axis", 0)
    return not np.diff(np.sort(indices % shape[axis], axis), axis=axis).all()


def _has_doubtful_boxes(node: Any, inputs: Mapping[str, Array]) -> bool:
    """ONNX does not say which of two equal scores is first, or what a negative width means."""
    if node.op_type != "NonMaxSuppression":
        return False
    boxes, scores = (inputs[name] for name in node.input[:2])
    has_sizes = any(each.name == "center_point_box" and each.i for each in node.attribute)
    return bool(has_sizes and boxes[..., 2:].min() < 0) or not np.diff(np.sort(scores)).all()


def _has_large_squares(node: Any, inputs: Mapping[str, Array]) -> bool:
    """Whether a sum of squares may overflow. ONNX does not say that it is kept in a wider type."""
    if not _SUMS_SQUARES.search(node.op_type) or (data := inputs[node.input[0]]).dtype.kind != "f":
        return False
    return bool(np.square(data, dtype=np.float64).sum() > np.finfo(data.dtype).max)


def _with_noise(arrays: Sequence[Array], random: np.random.Generator) -> Sequence[Array]:
    """Move each two copies of a tensor by opposite amounts, which differ for each element.

    So a value at a threshold, or tied with another, falls on the other side in one of them. A zero
    is moved too, since it may be only what one way of rounding has left.
    """
    first = arrays[0]
    if first.dtype.kind != "f":
        return arrays
    reach = _NOISE[first.itemsize] * (np.abs(first, dtype=np.float64) + scale_of(first) / 10)
    moved = []
    for up, down in zip(arrays[::2], arrays[1::2], strict=True):
        noise = reach * random.choice((-1, 1), first.shape) * random.uniform(0.6, 1.6, first.shape)
        moved += [np.asarray(up + noise, first.dtype), np.asarray(down - noise, first.dtype)]
    return moved
