"""Trace a PyTorch module with some of its sizes open, and find out for which sizes a trace holds.

A *guard* is a condition on the sizes that torch assumed while it traced, such as that one is even.
IREE checks none of them, so a module gives wrong answers where one is broken.
"""

import inspect
import logging
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ireefleet_jobs.resolve.job import InputTypes
from ireefleet_jobs.spec.job_spec import Dynamic
from ireefleet_jobs.tensors.types import TensorType
from ireefleet_workers.frontends.torch.lowering import user_inputs
from ireefleet_workers.frontends.tracing import Axes, common_types, in_order, named_axes, open_in
from ireefleet_workers.runner.wire import RefusedError

_GUARDS_LOG = "torch.fx.experimental.symbolic_shapes"
_NOT_THE_MODEL = (Path(torch.__file__).parent, Path(logging.__file__).parent, Path(__file__).parent)


@dataclass(frozen=True)
class Tracer:
    module: Any
    as_one_dict: bool
    """Named inputs are passed as one dictionary, and not as keywords."""

    def accepts(self, call: InputTypes) -> bool:
        """Whether the model itself runs on inputs of these types. Its buffers stay as they are."""
        buffers = {name: each.clone() for name, each in self.module.named_buffers()}
        try:
            with torch.no_grad():
                tensors = list(map(zeros, in_order(call)))
                torch.func.functional_call(self.module, buffers, *self._arguments(call, tensors))
        except Exception:
            return False
        return True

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
        for group in _groups(example, axes):
            size = _size_of(example, group)
            for other in (size + 1, 2 * size + 1, 8 * size):
                resized = _resized(example, group, other)
                guard = self._broken_guard(program, resized)
                if guard and (_is_fixed(guard) or self.accepts(resized)):
                    index, axis = min(group)
                    raise RefusedError(
                        f"{self._place_of(guard, example, axes)} needs a fixed size: PyTorch's "
                        f"trace does not hold once axis {axis} of {self._names(usual)[index]} is "
                        f"{other} and not {size}. Change that code, name fewer axes in `dynamic`, "
                        "or drop it.",
                        cause="its code needs a fixed size",
                    )
        return program

    def require_to_hold(self, program: Any, calls: Sequence[InputTypes]) -> None:
        for call in calls:
            if self._broken_guard(program, call):
                raise RefusedError(
                    "PyTorch's trace for the other cases does not hold for "
                    f"{', '.join(map(str, in_order(call)))}.",
                    cause="one trace does not serve all its cases",
                )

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
        given = program.call_spec.in_spec.flatten_up_to(self._arguments(call, in_order(call)))
        pairs = [
            (traced, size)
            for value, type in zip(_traced_inputs(program), given, strict=True)
            for traced, size in zip(value.shape, type.shape, strict=True)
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
    return dict(zip(call, types, strict=True)) if isinstance(call, dict) else tuple(types)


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
