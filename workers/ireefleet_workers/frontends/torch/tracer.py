"""Trace a PyTorch module with some of its sizes open, and find out for which sizes a trace holds.

A *guard* is a condition on the sizes that torch assumed while it traced, such as that one is even.
IREE checks none of them, so a module gives wrong answers where one is broken. torch also assumes
that no open size is 1, and keeps no guard for that.
"""

import inspect
import logging
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ireefleet_jobs.resolve.job import InputTypes
from ireefleet_jobs.spec.job_spec import Dynamic
from ireefleet_jobs.tensors.types import TensorType
from ireefleet_workers.frontends.torch.lowering import user_inputs
from ireefleet_workers.frontends.tracing import (
    MOST_TRIED_ELEMENTS,
    Axes,
    common_types,
    in_order,
    in_the_form_of,
    named_axes,
    open_in,
)
from ireefleet_workers.runner.wire import RefusedError

_GUARDS_LOG = "torch.fx.experimental.symbolic_shapes"
_NOT_THE_MODEL = (Path(torch.__file__).parent, Path(logging.__file__).parent, Path(__file__).parent)


@dataclass(frozen=True)
class Tracer:
    module: Any
    as_one_dict: bool
    """Named inputs are passed as one dictionary, and not as keywords."""

    def accepts(self, call: InputTypes) -> bool:
        """Whether the model itself runs on inputs of these types."""
        return self._outputs(self.module, call, list(map(zeros, in_order(call)))) is not None

    def trace_all(self, calls: Sequence[InputTypes]) -> Any:
        """Trace it with the sizes open in which the calls differ."""
        axes = _differing_axes(calls)
        # The largest, since torch takes a size of 1 for a constant.
        largest = (
            tuple(map(max, zip(*(each.static_shape for each in types), strict=True)))
            for types in zip(*map(in_order, calls), strict=True)
        )
        return self._trace(_with_shapes(calls[0], largest), axes)

    def trace_open(self, calls: Sequence[InputTypes], dynamic: Dynamic) -> Any:
        """Trace it for all sizes, or refuse with the line of its code that needs a fixed one."""
        axes = _differing_axes(calls)
        usual = sorted(calls, key=lambda call: sum(t.count for t in in_order(call)))[
            len(calls) // 2
        ]
        if isinstance(dynamic, dict):
            axes |= named_axes(dynamic, self._names(usual), usual)
        else:
            axes |= self._open_axes(usual)
        example = usual
        for group in _groups(usual, axes):
            example = _resized(example, group, max(2, _size_of(usual, group)))
        program = self._trace(example, axes)
        names = self._names(usual)
        for group in _groups(example, axes):
            index, axis = min(group)
            size = _size_of(example, group)
            if broken := self._first_break(program, example, group):
                other, guard = broken
                raise RefusedError(
                    f"{self._place_of(guard, example, axes)} needs a fixed size: PyTorch's trace "
                    f"does not hold once axis {axis} of {names[index]} is {other} and not {size}. "
                    "Change that code, name fewer axes in `dynamic`, or drop it.",
                    cause="its code needs a fixed size",
                )
        return program

    def require_to_hold(self, program: Any, calls: Sequence[InputTypes], *, strict: bool) -> None:
        """Refuse a trace that answers a call wrongly, or if `strict`, whose guard one breaks."""
        for call in calls:
            is_broken = self._broken_guard(program, call) is not None
            is_in_doubt = is_broken or _has_open_one(program, self._in_traced_order(program, call))
            if (is_broken and strict) or (is_in_doubt and self._answers_otherwise(program, call)):
                raise RefusedError(
                    "PyTorch's trace for the other cases does not hold for "
                    f"{', '.join(map(str, in_order(call)))}, since the code branches or loops on a "
                    "size. Change that code, or give that case a program of its own.",
                    cause="one trace does not serve all its cases",
                )

    def _first_break(
        self, program: Any, example: InputTypes, group: Axes
    ) -> tuple[int, Any] | None:
        """Find a size that the model takes and its trace does not serve, with the guard it breaks.

        Small sizes break guards of torch's own that are only about strides, so those count only if
        the answer changes.
        """
        size, seen = _size_of(example, group), set()
        for other in _sizes_to_try(program, example, group):
            resized = _resized(example, group, other)
            guard = self._broken_guard(program, resized)
            if guard and _is_fixed(guard):
                return other, guard
            if other > size:
                if guard and guard.expr not in seen and self.accepts(resized):
                    return other, guard
                is_far = other > 8 * size  # Nearer ones may be refused for not dividing evenly.
                seen |= {guard.expr} if guard and is_far else set()
            elif (guard or other == 1) and self._answers_otherwise(program, resized):
                return other, guard
        return None

    def _answers_otherwise(self, program: Any, call: InputTypes) -> bool:
        """Whether the model takes random inputs of these types, and its trace answers otherwise."""
        tensors = list(map(_drawn, in_order(call)))
        if (wanted := self._outputs(self.module, call, tensors)) is None:
            return False
        traced = program.module(check_guards=False)
        traced.validate_inputs = False
        got = self._outputs(traced, call, tensors)
        return got is None or len(got) != len(wanted) or not all(map(_is_close, got, wanted))

    def _outputs(self, module: Any, call: InputTypes, tensors: Sequence[Any]) -> list[Any] | None:
        """Run a module, or give None if it refuses. Its buffers and inputs stay as they are."""
        buffers = {name: each.clone() for name, each in module.named_buffers()}
        arguments = self._arguments(call, [each.clone() for each in tensors])
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=()):
                results = torch.func.functional_call(module, buffers, *arguments)
        except Exception:
            return None
        return [each for each in pytree.tree_leaves(results) if isinstance(each, torch.Tensor)]

    def _in_traced_order(self, program: Any, call: InputTypes) -> list[TensorType]:
        given = self._arguments(call, in_order(call))
        return list(program.call_spec.in_spec.flatten_up_to(given))

    def _trace(self, example: InputTypes, axes: Axes) -> Any:
        tensors = list(map(zeros, in_order(example)))
        sizes = torch.export.ShapesCollection()
        for index, tensor in enumerate(tensors):
            sizes[tensor] = {axis: torch.export.Dim.AUTO for own, axis in axes if own == index}
        args, kwargs = self._arguments(example, tensors)
        return torch.export.export(
            self.module, args, kwargs, dynamic_shapes=sizes if axes else None
        )

    def _arguments(self, call: InputTypes, values: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        if not isinstance(call, dict):
            return tuple(values), {}
        named = dict(zip(call, values, strict=True))
        return ((named,), {}) if self.as_one_dict else ((), named)

    def _names(self, call: InputTypes) -> list[str]:
        if isinstance(call, dict):
            return list(call)
        names = list(inspect.signature(self.module.forward).parameters)
        return [*names, *map(str, range(len(names), len(call)))][: len(call)]

    def _open_axes(self, call: InputTypes) -> Axes:
        """Find the axes along which the model itself takes another size."""
        every = {
            (i, axis) for i, each in enumerate(in_order(call)) for axis in range(len(each.shape))
        }
        found: Axes = set()
        for group in _groups(call, every):
            size = _size_of(call, group)
            others = filter(None, (2 * size, size // 2 if size > 2 else 0))
            if any(self.accepts(_resized(call, group, other)) for other in others):
                found |= group
        return found

    def _broken_guard(self, program: Any, call: InputTypes) -> Any:
        """Find a guard that a call's sizes break. Sizes of 1, which no trace has, break none."""
        given = self._in_traced_order(program, call)
        pairs = [
            (traced, size)
            for value, type in zip(_traced_inputs(program), given, strict=True)
            for traced, size in zip(value.shape, type.static_shape, strict=True)
        ]
        guards = _guards_of(program)
        sizes: dict[Any, int] = {}
        for traced, size in pairs:
            if not isinstance(traced, int) and traced.node.expr.is_Symbol:
                sizes.setdefault(traced.node.expr, size)
        for traced, size in pairs:
            expression = traced if isinstance(traced, int) else traced.node.expr
            if size != (expression if isinstance(expression, int) else expression.subs(sizes)):
                equations = (g for g in guards if g.expr.is_Equality and expression in g.expr.args)
                return next(equations, guards[0] if guards else None)
        sizes = {symbol: size for symbol, size in sizes.items() if size > 1}
        known = (guard for guard in guards if guard.expr.free_symbols <= sizes.keys())
        return next((guard for guard in known if not guard.expr.subs(sizes)), None)

    def _place_of(self, guard: Any, example: InputTypes, axes: Axes) -> str:
        """Trace it again, and look at the stack when torch logs that guard, as it keeps none."""
        if guard is None:
            return "Code that treats a size of 1 apart"
        places: list[traceback.FrameSummary] = []

        def note(record: logging.LogRecord) -> bool:
            if f" {guard.expr} [guard added]" in record.getMessage():
                stack = traceback.extract_stack()
                places.append(next(filter(_is_the_models, reversed(stack))))
            return False

        logger = logging.getLogger(_GUARDS_LOG)
        level = logger.level
        logger.setLevel(logging.INFO)
        logger.addFilter(note)
        try:
            self._trace(example, axes)
        finally:
            logger.removeFilter(note)
            logger.setLevel(level)
        if not places:
            return "An operation"
        return f"`{places[0].line}`, at {Path(places[0].filename).name}:{places[0].lineno},"


def zeros(type: TensorType) -> Any:
    return torch.zeros(type.static_shape, dtype=getattr(torch, type.dtype.numpy_name))


def _drawn(type: TensorType) -> Any:
    """Draw floats. Integers are 0 and 1, which are valid as tokens and as masks."""
    values = torch.rand(type.static_shape, generator=torch.Generator().manual_seed(0))
    return (values > 0.2 if type.dtype.is_exact else values).to(zeros(type).dtype)


def _is_close(got: Any, wanted: Any) -> bool:
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return False
    return bool(torch.allclose(got, wanted, rtol=1e-4, atol=1e-5, equal_nan=True))


def _sizes_to_try(program: Any, example: InputTypes, group: Axes) -> list[int]:
    """List sizes near the example's, near each number in a guard, and at each power of 2."""
    size = _size_of(example, group)
    atoms = (atom for guard in _guards_of(program) for atom in guard.expr.atoms())
    numbers = {abs(int(atom)) for atom in atoms if atom.is_Integer}
    sizes = {1, 2, 3, size + 1, 2 * size + 1, 8 * size, *(1 << power for power in range(27))}
    sizes |= {number + step for number in numbers for step in (-1, 0, 1)}
    most = size * MOST_TRIED_ELEMENTS // sum(each.count for each in in_order(example))
    larger = sorted(each for each in sizes if size < each <= max(most, 8 * size))
    return [*larger, *sorted((each for each in sizes if 0 < each < size), reverse=True)]


def _has_open_one(program: Any, types: Sequence[TensorType]) -> bool:
    """Whether a size is 1 where the trace has left it open."""
    return any(
        size == 1 and not isinstance(traced, int)
        for value, type in zip(_traced_inputs(program), types, strict=True)
        for traced, size in zip(value.shape, type.shape, strict=True)
    )


def dynamic_sizes(type: TensorType) -> dict[int, Any]:
    return {axis: torch.export.Dim.AUTO for axis, size in enumerate(type.shape) if size is None}


def _differing_axes(calls: Sequence[InputTypes]) -> Axes:
    common = in_order(common_types(calls))
    if None in common:
        raise RefusedError(
            "The cases pass an input in different ranks or element types, and one export serves "
            "only one of each. Give those cases a program of their own."
        )
    return open_in(common)


def _groups(call: InputTypes, axes: Axes) -> Iterator[Axes]:
    """Group the axes that are at one place and equally long, and so most likely go together."""
    groups: dict[tuple[int, int], Axes] = {}
    for index, axis in sorted(axes):
        groups.setdefault((axis, _size_of(call, {(index, axis)})), set()).add((index, axis))
    return iter(groups.values())


def _size_of(call: InputTypes, group: Axes) -> int:
    index, axis = min(group)
    return in_order(call)[index].static_shape[axis]


def _resized(call: InputTypes, group: Axes, size: int) -> InputTypes:
    shapes = (
        tuple(size if (index, axis) in group else own for axis, own in enumerate(each.static_shape))
        for index, each in enumerate(in_order(call))
    )
    return _with_shapes(call, shapes)


def _with_shapes(call: InputTypes, shapes: Iterable[tuple[int, ...]]) -> InputTypes:
    types = (TensorType(s, each.dtype) for s, each in zip(shapes, in_order(call), strict=True))
    return in_the_form_of(call, types)


def _traced_inputs(program: Any) -> list[Any]:
    values = {
        node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")
    }
    return [values[each.name] for each in user_inputs(program)]


def _guards_of(program: Any) -> list[Any]:
    mode = torch._guards.detect_fake_mode(_traced_inputs(program))
    return list(mode.shape_env.guards) if mode and mode.shape_env else []


def _is_fixed(guard: Any) -> bool:
    """Whether a guard sets a size to a number."""
    return bool(guard.expr.is_Equality and guard.expr.lhs.is_Symbol and guard.expr.rhs.is_Integer)


def _is_the_models(frame: traceback.FrameSummary) -> bool:
    return not any(map(Path(frame.filename).is_relative_to, _NOT_THE_MODEL))
