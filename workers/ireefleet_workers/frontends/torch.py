"""PyTorch's exported programs, through iree-turbine, with torch as the reference."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from ireefleet_jobs.signatures import Argument, Function
from ireefleet_jobs.tensors.types import Array, TensorType, dtype_named, dtype_of, raw_bytes
from ireefleet_workers.frontends import Conversion, Converted, Frontend, Reference, Source
from ireefleet_workers.runner.wire import RefusedError


class Torch(Frontend):
    def signatures(self, source: Source) -> list[Function]:
        program = _read(source)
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
                    _argument(values[n], label)
                    for n, label in zip(inputs, input_names, strict=True)
                ),
                outputs=tuple(
                    _argument(values[n], label)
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
        program = _read(conversion.source)
        conversion.note_dialect(".fx.txt", str(program))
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
        return Module(_read(source))


class Module(Reference):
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


def _read(source: Source) -> Any:
    try:
        return torch.export.load(source.path)
    except Exception as error:
        raise RefusedError(
            f"torch {torch.__version__} cannot load {source.model.name}: it is damaged, or from "
            f"another release. Export it again.\n{error}"
        ) from None


def _paths(tree: Any) -> list[str]:
    def word(key: Any) -> str:
        return str(getattr(key, "key", getattr(key, "idx", getattr(key, "name", ""))))

    return [".".join(map(word, path)) for path, _ in pytree.tree_flatten_with_path(tree)[0]]


def _argument(value: Any, name: str) -> Argument:
    shape = tuple(size if isinstance(size, int) else None for size in value.shape)
    dims = tuple("" if isinstance(size, int) else str(size) for size in value.shape)
    dtype = dtype_named(str(value.dtype).removeprefix("torch."))
    return Argument(name=name, type=TensorType(shape, dtype), dims=dims)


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
