"""The function that an exported program stands for."""

import sys
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from ireefleet_jobs.tensors.signatures import AllowedSizes, Argument, Function
from ireefleet_jobs.tensors.types import TensorType, dtype_named
from ireefleet_workers.runner.wire import RefusedError


def function_of(program: Any) -> Function:
    """Without its constants, such as a flag or a None: the export has fixed their values."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    inputs, outputs = user_inputs(program), user_outputs(program)
    for each in (*inputs, *outputs):
        if not is_constant(each) and not isinstance(values.get(each.name), torch.Tensor):
            raise RefusedError(
                f"The program takes or returns {each.name}, which is neither a tensor nor a "
                "constant. Export a wrapper that has a tensor in its place."
            )

    # A function's one dictionary goes by its keys alone, and all else by torch's own names.
    names = [each.name for each in inputs]
    args, kwargs = pytree.tree_unflatten(names, program.call_spec.in_spec)
    keyed = len(args) == 1 and isinstance(args[0], dict) and not kwargs
    input_names = _paths(args[0]) if keyed else names
    output_names = _paths(pytree.tree_unflatten([""] * len(outputs), program.call_spec.out_spec))
    return Function(
        name="main",
        inputs=tuple(
            argument_of(values[each.name], label).replace(sizes=_sizes(values[each.name], program))
            for each, label in zip(inputs, input_names, strict=True)
            if not is_constant(each)
        ),
        outputs=tuple(
            argument_of(values[each.name], label)
            for each, label in zip(outputs, output_names, strict=True)
            if not is_constant(each)
        ),
    )


def user_inputs(program: Any) -> list[Any]:
    return [s.arg for s in program.graph_signature.input_specs if s.kind == InputKind.USER_INPUT]


def user_outputs(program: Any) -> list[Any]:
    return [s.arg for s in program.graph_signature.output_specs if s.kind == OutputKind.USER_OUTPUT]


def is_constant(argument: Any) -> bool:
    return isinstance(argument, ConstantArgument)


def _paths(tree: Any) -> list[str]:
    def word(key: Any) -> str:
        return str(getattr(key, "key", getattr(key, "idx", getattr(key, "name", ""))))

    return [".".join(map(word, path)) for path, _ in pytree.tree_flatten_with_path(tree)[0]]


def argument_of(value: Any, name: str) -> Argument:
    shape = tuple(size if isinstance(size, int) else None for size in value.shape)
    dims = tuple("" if isinstance(size, int) else str(size) for size in value.shape)
    dtype = dtype_named(str(value.dtype).removeprefix("torch."))
    return Argument(name=name, type=TensorType(shape, dtype), dims=dims)


def _sizes(value: Any, program: Any) -> tuple[AllowedSizes, ...]:
    """From each `Dim`. A derived one is `a * root + b`, and so keeps in step with its root."""

    def along(size: Any) -> AllowedSizes:
        roots = () if isinstance(size, int) else tuple(size.node.expr.free_symbols)
        if len(roots) != 1 or (bounds := program.range_constraints.get(roots[0])) is None:
            return AllowedSizes()

        def at(root: int) -> int:
            return int(size.node.expr.subs(roots[0], root))

        most = int(bounds.upper) if bounds.upper < sys.maxsize - 1 else None
        first = max(int(bounds.lower), AllowedSizes().first)
        return AllowedSizes(
            first=at(first), step=at(first + 1) - at(first), most=None if most is None else at(most)
        )

    return tuple(map(along, value.shape))
