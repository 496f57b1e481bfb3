"""A Hugging Face model, exported through PyTorch, with the model itself as the reference."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ireefleet_jobs.resolve.job import InputTypes
from ireefleet_jobs.tensors.signatures import Function
from ireefleet_jobs.tensors.sources import Tensor
from ireefleet_workers.frontends import Conversion, Converted, Reference, Source
from ireefleet_workers.frontends.hf.examples import example_inputs
from ireefleet_workers.frontends.hf.loading import TensorsOnly, load_model, require_stored_weights
from ireefleet_workers.frontends.torch import Torch, TorchReference
from ireefleet_workers.frontends.torch.exporting import export
from ireefleet_workers.runner.wire import RefusedError


class HuggingFace(Torch):
    """A source that is a file is a part that `explain` has cut from a model, and plain PyTorch."""

    archive_from = 4 << 20

    def __init__(self) -> None:
        self._latest: tuple[Path, TensorsOnly, Any] | None = None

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
        (function,) = super().signatures(source)
        if source.path.is_file():
            return [function]
        outputs = (
            each.replace(is_deep=bool(each.type and not each.type.dtype.is_exact))
            for each in function.outputs
        )
        function = function.replace(outputs=tuple(outputs))
        if source.model.input_types:
            return [function]
        examples = example_inputs(self._exported(source)[0].model, source.path)
        inputs = tuple(each.replace(example=examples[each.name]) for each in function.inputs)
        return [function.replace(inputs=inputs)]

    def convert(self, conversion: Conversion) -> Converted:
        if conversion.source.path.is_file():
            return super().convert(conversion)
        module, _ = self._exported(conversion.source)
        try:
            made = super().convert(conversion)
        finally:
            self._latest = None
        steps = [f"{type(module.model).__name__} in f32, without a cache", *made.steps]
        return replace(made, steps=steps, warnings=[*module.warnings, *made.warnings])

    def load(self, source: Source) -> Reference:
        if source.path.is_file():
            return super().load(source)
        module = load_model(source.path)

        def call(function: Function, tensors: Sequence[Any]) -> Any:
            return module({a.name: t for a, t in zip(function.inputs, tensors, strict=True)})

        return TorchReference(call)

    def _exported(self, source: Source) -> tuple[TensorsOnly, Any]:
        """One export serves all the stages of an import."""
        if self._latest is None or self._latest[0] != source.path:
            module = load_model(source.path)
            calls = [_by_name(each, module, source) for each in source.model.input_types]
            calls = calls or [_types_of(example_inputs(module.model, source.path))]
            try:
                program = export(module, calls, as_one_dict=True)
            except RefusedError:
                raise
            except Exception as error:
                whose = "the case's inputs" if source.model.input_types else "inputs that we made"
                raise RefusedError(
                    f"PyTorch cannot export {type(module.model).__name__} with {whose}, so IREE "
                    f"never saw it.\n{type(error).__name__}: {error}"
                ) from None
            require_stored_weights(module, program)
            self._latest = source.path, module, program
        return self._latest[1:]


def _types_of(tensors: dict[str, Tensor]) -> InputTypes:
    return {name: each.type for name, each in tensors.items()}


def _by_name(types: InputTypes, module: TensorsOnly, source: Source) -> InputTypes:
    """Inputs in a list stand for those that we would make, in their order."""
    if isinstance(types, dict):
        module.require_parameters(types)
        return types
    names = list(example_inputs(module.model, source.path))
    if len(types) > len(names):
        raise RefusedError(f"In a list, the inputs are {', '.join(names)}. Give others by name.")
    return dict(zip(names, types, strict=False))


FRONTEND = HuggingFace()
