"""PyTorch's modules and exported programs, with torch as the reference."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from ireefleet_jobs.tensors.signatures import Function
from ireefleet_jobs.tensors.types import Array, as_array, dtype_of, raw_bytes
from ireefleet_workers.frontends import Conversion, Converted, Frontend, Inside, Reference, Source
from ireefleet_workers.frontends.torch.exporting import read_program, save_module, save_program
from ireefleet_workers.frontends.torch.inside import OtherChoices
from ireefleet_workers.frontends.torch.lowering import function_of, is_constant, lower, user_inputs
from ireefleet_workers.frontends.tracing import TRACING_ADVICE
from ireefleet_workers.frontends.user_code import named_value, needs_arguments, user_code
from ireefleet_workers.runner.wire import RefusedError


class Torch(Frontend):
    archive_from = 1 << 30
    """Bytes of weights. Below that, the module stands alone."""

    def preload(self) -> None:
        import iree.turbine.aot  # noqa: F401
        import torch._export.serde.serialize  # noqa: F401

    def program(self, source: Source) -> Any:
        return read_program(source)

    def save(self, source: Source, out: Path) -> str | None:
        """`Name` is a module, a function of tensors, or what gives a module when called bare."""
        if not source.model.symbol:
            return None
        kinds = torch.nn.Module | torch.export.ExportedProgram
        path = out / f"{source.stem}.pt2"
        with user_code(source):
            torch.manual_seed(0)
            value = named_value(source)
            if callable(value) and not isinstance(value, kinds) and not needs_arguments(value):
                value = value()
        with user_code(source, TRACING_ADVICE):
            if isinstance(value, torch.export.ExportedProgram):
                save_program(value, path)
            elif callable(value):
                model = source.model
                save_module(value, model.input_types, model.dynamic, path, can_trace_again=True)
            else:
                raise RefusedError(
                    f"{source.model.name}:{source.model.symbol} gives a {type(value).__name__}. "
                    "Name a torch.nn.Module."
                )
        return path.name

    def signatures(self, source: Source) -> list[Function]:
        return [function_of(self.program(source))]

    def convert(self, conversion: Conversion) -> Converted:
        program = self.program(conversion.source)
        conversion.note_dialect(".fx.txt", str(program))
        return lower({"main": program}, conversion, archive_from=self.archive_from)

    def load(self, source: Source) -> Reference:
        program = read_program(source)
        module = program.module()
        inputs = user_inputs(program)

        def call(function: Function, tensors: Sequence[Any]) -> Any:
            given = iter(tensors)
            leaves = [each.value if is_constant(each) else next(given) for each in inputs]
            args, kwargs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
            return module(*args, **kwargs)

        return TorchReference(call)


class TorchReference(Reference):
    can_look_inside = True

    def __init__(self, call: Callable[[Function, Sequence[Any]], Any]) -> None:
        self._call, self.engine = call, f"torch {torch.__version__} on CPU"

    def prepare(self, function: Function, inputs: Sequence[Array]) -> Callable[[], list[Array]]:
        tensors = [to_tensor(each) for each in inputs]
        return lambda: list(map(as_array, self._outputs(function, tensors)))

    def call_in_place(self, function: Function, inputs: Sequence[Array]) -> list[Array]:
        tensors = [to_tensor(each) for each in inputs]
        outputs = list(map(as_array, self._outputs(function, tensors)))
        for array, tensor in zip(inputs, tensors, strict=True):
            array[...] = as_array(tensor)
        return outputs

    def look_inside(
        self, function: Function, inputs: Sequence[Array], replaces_nans: bool
    ) -> Inside | None:
        tensors = [to_tensor(each) for each in inputs]
        try:
            with OtherChoices(tensors, replaces_nans) as choices:
                outputs = self._outputs(function, tensors)
        except Exception:  # The model may assert what another choice makes untrue.
            return None
        selections = {index: choices.selection_of(each) for index, each in enumerate(outputs)}
        return Inside(
            outputs=list(map(as_array, outputs)),
            open_choice=choices.open_choice,
            selections={index: each for index, each in selections.items() if each},
        )

    def _outputs(self, function: Function, tensors: Sequence[Any]) -> list[Any]:
        with torch.no_grad():
            results = pytree.tree_leaves(self._call(function, tensors))
        return [each for each in results if isinstance(each, torch.Tensor)]


def to_tensor(array: Array) -> Any:
    """Convert an array, through bytes where numpy and torch share no type, as with bfloat16."""
    if (dtype := dtype_of(array.dtype)).is_native:
        return torch.from_numpy(array.copy())
    data = torch.from_numpy(np.array(raw_bytes(array)))
    return data.view(getattr(torch, dtype.numpy_name)).reshape(array.shape)


FRONTEND = Torch()
