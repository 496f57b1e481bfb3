"""A Hugging Face model, exported through PyTorch. None of its folder's own code ever runs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ireefleet_jobs.resolve.job import InputTypes
from ireefleet_jobs.spec.job_spec import Dynamic
from ireefleet_jobs.tensors.signatures import Argument, Function
from ireefleet_jobs.tensors.sources import Tensor
from ireefleet_jobs.tensors.types import DTYPES, Array, TensorType
from ireefleet_workers.frontends import Conversion, Converted, Reference, Source
from ireefleet_workers.frontends.hf.examples import example_inputs
from ireefleet_workers.frontends.hf.generator import GeneratingReference, GeneratorExport
from ireefleet_workers.frontends.hf.loading import TensorsOnly, load_model, require_stored_weights
from ireefleet_workers.frontends.hf.widening import widen_inside
from ireefleet_workers.frontends.torch import Torch, TorchReference, to_tensor
from ireefleet_workers.frontends.torch.exporting import export
from ireefleet_workers.frontends.torch.lowering import lower, paths_in
from ireefleet_workers.runner.wire import RefusedError


class HuggingFace(Torch):
    """A source that is a file is a part that `explain` has cut from a model, and plain PyTorch."""

    archive_from = 4 << 20
    has_stateless_models = True

    def __init__(self) -> None:
        self._latest: tuple[Path, TensorsOnly, Any] | None = None
        self._latest_generator: tuple[Path, GeneratorExport] | None = None

    def preload(self) -> None:
        super().preload()
        import huggingface_hub.constants
        import transformers.modeling_utils

        # A config can name other repositories, such as for kernels. None is ever fetched.
        huggingface_hub.constants.HF_HUB_OFFLINE = True
        transformers.logging.disable_progress_bar()

    def program(self, source: Source) -> Any:
        return super().program(source) if source.path.is_file() else self._exported(source)[1]

    def signatures(self, source: Source) -> list[Function]:
        if source.model.generator:
            return self.generator(source).functions()
        (function,) = super().signatures(source)
        if source.path.is_file():
            return [function]
        outputs = (
            each.replace(is_deep=bool(each.type and not each.type.dtype.is_exact))
            for each in function.outputs
        )
        module, _ = self._exported(source)
        limited = (_limited_to(module.most_tokens, each) for each in function.inputs)
        function = function.replace(inputs=tuple(limited), outputs=tuple(outputs))
        if source.model.input_types:
            return [function]
        examples = _examples(module, source)
        inputs = tuple(each.replace(example=examples[each.name]) for each in function.inputs)
        return [function.replace(inputs=inputs)]

    def convert(self, conversion: Conversion) -> Converted:
        if conversion.source.path.is_file():
            return super().convert(conversion)
        if conversion.source.model.generator:
            return self._convert_generator(conversion)
        module, _ = self._exported(conversion.source)
        try:
            made = super().convert(conversion)
        finally:
            self._latest = None
        dtype = conversion.source.model.dtype
        steps = [f"{type(module.model).__name__} in {dtype}, without a cache", *made.steps]
        return replace(made, steps=steps, warnings=[*module.warnings, *made.warnings])

    def load(self, source: Source) -> Reference:
        if source.path.is_file():
            return super().load(source)
        return HubReference(load_model(source.path, source.model.task, source.model.dtype))

    def load_to_check(self, source: Source) -> Reference:
        model = source.model
        if model.generator:
            return GeneratingReference(source)
        if model.dtype == "f32":
            return self.load(source)
        reference = HubReference(load_model(source.path, model.task))
        reference.at_half_precision = model.dtype, self.load(source)
        return reference

    def generator(self, source: Source) -> GeneratorExport:
        """Load and check a model that generates, once for all the stages of an import."""
        if self._latest_generator is None or self._latest_generator[0] != source.path:
            self._latest_generator = None  # Its memory is needed.
            self._latest_generator = source.path, GeneratorExport(source)
        return self._latest_generator[1]

    def _convert_generator(self, conversion: Conversion) -> Converted:
        export = self.generator(conversion.source)
        self._latest_generator = None
        conversion.note_dialect(".fx.txt", "\n".join(map(str, export.programs.values())))
        made = lower(export.programs, conversion, archive_from=self.archive_from)
        name, dtype = type(export.module.model).__name__, conversion.source.model.dtype
        steps = [f"{name} in {dtype}, with a cache of {export.decoding.cache_length:,} tokens"]
        steps += ["arranged for a CPU"] if export.is_for_a_cpu else []
        return replace(
            made,
            steps=[*steps, *made.steps],
            warnings=[*export.warnings, *made.warnings],
            decoding=export.decoding,
        )

    def _exported(self, source: Source) -> tuple[TensorsOnly, Any]:
        """Export the model, once for all the stages of an import."""
        if self._latest is None or self._latest[0] != source.path:
            module = load_model(source.path, source.model.task, source.model.dtype)
            calls = _calls_of(module, source)
            dynamic = source.model.dynamic
            dynamic = _batch_and_sequence(calls[0]) if dynamic is True else dynamic
            try:
                program = export(module, calls, dynamic, as_one_dict=True)
            except RefusedError:
                raise
            except Exception as error:
                whose = "the case's inputs" if source.model.input_types else "inputs that we made"
                raise RefusedError(
                    f"PyTorch cannot export {type(module.model).__name__} with {whose}, so IREE "
                    f"never saw it.\n{type(error).__name__}: {error}",
                    cause=f"PyTorch cannot export it: {type(error).__name__}",
                ) from None
            require_stored_weights(module, program)
            self._latest = source.path, module, widen_inside(program)
        return self._latest[1:]


class HubReference(TorchReference):
    def __init__(self, module: TensorsOnly) -> None:
        super().__init__(self._call_by_name)
        self._module = module

    def function_like(self, function: Function, inputs: Sequence[Array]) -> Function:
        """Name the inputs as the model does, and call it for the names of its outputs."""
        names = [each.name for each in function.inputs]
        if len(names) == 1 and not self._module.takes(names[0]):
            names = [self._module.model.main_input_name]
        self._module.require_parameters(names)
        arguments, tensors = [], []
        for name, array in zip(names, inputs, strict=True):
            type = TensorType.of(array)
            type = type.with_dtype(DTYPES["i64" if type.dtype.is_exact else "f32"])
            arguments.append(Argument(name=name, type=type))
            tensors.append(to_tensor(array.astype(type.dtype.numpy)))
        own = Function(name="main", inputs=tuple(arguments), outputs=())
        with torch.no_grad():
            outputs = paths_in(self._call_by_name(own, tensors))
        return own.replace(outputs=tuple(Argument(name=name) for name in outputs))

    def _call_by_name(self, function: Function, tensors: Sequence[Any]) -> Any:
        return self._module({a.name: t for a, t in zip(function.inputs, tensors, strict=True)})


def _limited_to(most_tokens: int | None, argument: Argument) -> Argument:
    is_open = argument.type and argument.type.shape[1:] == (None,)
    if not (most_tokens and is_open and argument.name == "input_ids"):
        return argument
    batch, length = argument.sizes
    most = min(most_tokens, length.most or most_tokens)
    return argument.replace(sizes=(batch, length.replace(most=most)))


def _examples(module: TensorsOnly, source: Source) -> dict[str, Tensor]:
    return example_inputs(module.model, source.path, is_dynamic=bool(source.model.dynamic))


def _calls_of(module: TensorsOnly, source: Source) -> list[dict[str, TensorType]]:
    """Give the types to trace it with. A call that names its inputs wrongly fails as its case."""
    if not source.model.input_types:
        return [{name: each.type for name, each in _examples(module, source).items()}]
    calls, refusals = [], []
    for types in source.model.input_types:
        try:
            calls.append(_by_name(types, module, source))
        except RefusedError as refusal:
            refusals.append(refusal)
    if not calls:
        raise refusals[0]
    return calls


def _batch_and_sequence(call: dict[str, TensorType]) -> Dynamic:
    """Open the first axis of every input, and the second of tokens, masks and raw sound."""
    return {name: (0, 1) if len(each.shape) == 2 else (0,) for name, each in call.items()}


def _by_name(types: InputTypes, module: TensorsOnly, source: Source) -> dict[str, TensorType]:
    """Inputs in a list stand for those that we would make, in their order."""
    if isinstance(types, dict):
        return module.in_its_order(types)
    names = list(_examples(module, source))
    if len(types) > len(names):
        raise RefusedError(f"In a list, the inputs are {', '.join(names)}. Give others by name.")
    return dict(zip(names, types, strict=False))


FRONTEND = HuggingFace()
