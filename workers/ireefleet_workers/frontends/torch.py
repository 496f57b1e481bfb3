"""PyTorch's exported programs, through iree-turbine, with torch as the reference."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from ireefleet_jobs.tensors.signatures import AllowedSizes, Argument, Function
from ireefleet_jobs.tensors.types import Array, TensorType, dtype_named, dtype_of, raw_bytes
from ireefleet_workers.frontends import Conversion, Converted, Frontend, Reference, Source
from ireefleet_workers.runner.wire import RefusedError


class Torch(Frontend):
    def preload(self) -> None:
        import iree.turbine.aot  # noqa: F401
        import torch._export.serde.serialize  # noqa: F401

    def signatures(self, source: Source) -> list[Function]:
        program = read_program(source)
        values = {node.name: node.meta.get("val") for node in program.graph.nodes}
        signature = program.graph_signature
        inputs = [s.arg.name for s in signature.input_specs if s.kind == InputKind.USER_INPUT]
        outputs = [s.arg.name for s in signature.output_specs if s.kind == OutputKind.USER_OUTPUT]
        if not all(isinstance(values.get(name), torch.Tensor) for name in (*inputs, *outputs)):
            raise RefusedError(
                "The program takes or returns something other than tensors. "
                "Export a wrapper that has only tensors."
            )

        # A function's one dictionary goes by its keys alone, and all else by torch's own names.
        args, kwargs = pytree.tree_unflatten(inputs, program.call_spec.in_spec)
        keyed = len(args) == 1 and isinstance(args[0], dict) and not kwargs
        input_names = _paths(args[0]) if keyed else inputs
        output_names = _paths(pytree.tree_unflatten(outputs, program.call_spec.out_spec))
        return [
            Function(
                name="main",
                inputs=tuple(
                    argument_of(values[n], label).replace(sizes=_sizes(values[n], program))
                    for n, label in zip(inputs, input_names, strict=True)
                ),
                outputs=tuple(
                    argument_of(values[n], label)
                    for n, label in zip(outputs, output_names, strict=True)
                ),
            )
        ]

    def convert(self, conversion: Conversion) -> Converted:
        from iree.turbine import aot

        # Decomposing is what removes in-place operations, as in a residual block. With torch's
        # whole table it also yields operations that IREE cannot compile, so take just these.
        aten = torch.ops.aten
        norms = (
            aten._native_batch_norm_legit,
            aten._native_batch_norm_legit_functional,
            aten._native_batch_norm_legit_no_training,
        )
        program = read_program(conversion.source)
        conversion.note_dialect(".fx.txt", str(program))
        if _trains_batch_norm(program):
            raise RefusedError(
                "The program has a BatchNorm in training mode, which IREE cannot compile. "
                "Call model.eval(), and export it again."
            )
        forget_derived_ranges(program)
        program = program.run_decompositions(torch._decomp.get_decompositions(norms))
        if changed := list(program.graph_signature.user_inputs_to_mutate.values()):
            raise RefusedError(
                f"The program changes its input {changed[0]} in place, which cannot be checked. "
                "Clone that input first, and export it again."
            )
        # Turbine, not IREE's own FX importer, which freezes a buffer that the program changes.
        path = conversion.out / f"{conversion.source.stem}.mlir"
        aot.export(program).save_mlir(path)
        return Converted(path, ["in-place operations made functional", "exported by iree-turbine"])

    def load(self, source: Source) -> Reference:
        return TorchReference(read_program(source))


class TorchReference(Reference):
    def __init__(self, program: Any) -> None:
        self._module, self._structure = program.module(), program.call_spec.in_spec
        self.engine = f"torch {torch.__version__} on CPU"

    def prepare(self, function: Function, inputs: Sequence[Array]) -> Callable[[], list[Array]]:
        args, kwargs = pytree.tree_unflatten([_to_tensor(a) for a in inputs], self._structure)

        def call() -> list[Array]:
            with torch.no_grad():
                return [
                    _to_array(each) for each in pytree.tree_leaves(self._module(*args, **kwargs))
                ]

        return call


def read_program(source: Source) -> Any:
    try:
        return torch.export.load(source.path)
    except Exception as error:
        raise RefusedError(
            f"torch {torch.__version__} cannot load {source.model.name}: it is damaged, or from "
            f"another release. Export it again.\n{error}"
        ) from None


def forget_derived_ranges(program: Any) -> None:
    """Loading files `2 * n` among the symbols, on which torch then trips. `n` implies its range."""
    mode = torch._guards.detect_fake_mode([node.meta.get("val") for node in program.graph.nodes])
    ranges = mode.shape_env.var_to_range if mode and mode.shape_env else {}
    for size in [size for size in ranges if not size.is_Symbol]:
        del ranges[size]


def _trains_batch_norm(program: Any) -> bool:
    """One with no running statistics always counts as training, and compiles."""
    graphs = (m.graph for m in program.graph_module.modules() if hasattr(m, "graph"))
    for node in (node for graph in graphs for node in graph.nodes):
        if node.op == "call_function" and "batch_norm" in str(node.target) and len(node.args) > 5:
            running_mean, training = node.args[3], node.args[5]
            if running_mean is not None and training is True:
                return True
    return False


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


# Both go through bytes where numpy and torch share no type, as with bfloat16.


def _to_tensor(array: Array) -> Any:
    if (dtype := dtype_of(array.dtype)).is_native:
        return torch.from_numpy(array.copy())
    data = torch.from_numpy(np.array(raw_bytes(array)))
    return data.view(getattr(torch, dtype.numpy_name)).reshape(array.shape)


def _to_array(tensor: Any) -> Array:
    dtype = dtype_named(str(tensor.dtype).removeprefix("torch."))
    if dtype.is_native:
        return np.asarray(tensor.detach())
    data = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
    return TensorType(tuple(tensor.shape), dtype).view(data.data)


FRONTEND = Torch()
