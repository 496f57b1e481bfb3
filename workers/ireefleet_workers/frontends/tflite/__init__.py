"""TFLite, through Arm's converter to TOSA, with LiteRT as the reference."""

from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
from ai_edge_litert import interpreter as litert

from ireefleet_jobs.tensors.signatures import Argument, Function
from ireefleet_jobs.tensors.types import Array, TensorType, dtype_of
from ireefleet_workers.frontends import (
    Conversion,
    Converted,
    Frontend,
    Reference,
    Source,
    mlir,
    thread_count,
)
from ireefleet_workers.frontends.tflite import flatbuffer, saturation
from ireefleet_workers.runner.wire import RefusedError

_DYNAMIC_RANGE = (
    "The model has dynamic-range quantization: LiteRT rounds activations to 8 bits as it goes, "
    "while IREE keeps them as floats, so the two differ by about 1%. State a tolerance such as "
    "rtol = 0.03, or convert the model to float or to full int8."
)


class TfLite(Frontend):
    def signatures(self, source: Source) -> list[Function]:
        return [TfLiteReference(source).function]

    def convert(self, conversion: Conversion) -> Converted:
        import tosa_converter_for_tflite as converter

        path, steps = conversion.source.path, ["converted to TOSA"]
        if conversion.pins:
            types, path = conversion.pinned_types(), conversion.out / "pinned.tflite"
            flatbuffer.write_pinned(conversion.source.path, types, path)
            steps.append(f"sizes pinned to {', '.join(map(str, types))}")
        # As bytecode: the converter's text is in a syntax of TOSA that IREE's parser refuses.
        bytecode = conversion.out / "tosa.mlirbc"
        converter.tflite_flatbuffer_to_tosa_mlir(
            str(path), str(bytecode), converter.TosaConverterOutputFormat.Bytecode
        )
        with mlir.parsed(bytecode) as module:
            if saturation.saturate(module, flatbuffer.quantizers_in(path)):
                steps.append("QUANTIZE made to saturate")
            return Converted(conversion.write(str(module)), steps)

    def load(self, source: Source) -> Reference:
        return TfLiteReference(source)


class TfLiteReference(Reference):
    def __init__(self, source: Source) -> None:
        name, self._path = source.model.name, source.path
        self.engine = f"LiteRT {version('ai-edge-litert')} on CPU"
        try:
            self._interpreter = litert.Interpreter(
                model_path=str(source.path), num_threads=thread_count()
            )
        except ValueError as error:
            raise RefusedError(
                f"{name} is truncated or damaged: LiteRT cannot load it. "
                f"Export or download it again.\n{error}"
            ) from None
        signatures = self._interpreter.get_signature_list()
        if len(signatures) > 1:
            raise RefusedError(
                f"{name} has the signatures {', '.join(signatures)}. Convert one at a time."
            )
        self._inputs = self._interpreter.get_input_details()
        self._outputs = self._interpreter.get_output_details()
        runner = self._interpreter.get_signature_runner() if signatures else None
        self.function = Function(
            name="main",
            inputs=_arguments(self._inputs, runner.get_input_details() if runner else {}),
            outputs=_arguments(self._outputs, runner.get_output_details() if runner else {}),
        )

    def prepare(self, function: Function, inputs: Sequence[Array]) -> Callable[[], list[Array]]:
        interpreter = self._interpreter
        given = [(each["index"], array) for each, array in zip(self._inputs, inputs, strict=True)]

        def call() -> list[Array]:
            for index, array in given:
                interpreter.resize_tensor_input(index, array.shape)
            interpreter.allocate_tensors()  # Does nothing while the shapes stay the same.
            for index, array in given:
                interpreter.set_tensor(index, array)
            interpreter.invoke()
            return [interpreter.get_tensor(each["index"]) for each in self._outputs]

        return call

    def caveats(self, function: Function) -> list[str]:
        return [_DYNAMIC_RANGE] if flatbuffer.has_dynamic_range(self._path) else []


def _arguments(tensors: Sequence[Any], by_name: dict[str, Any]) -> tuple[Argument, ...]:
    """In the graph's order, which TOSA keeps, under the signature's names where it has some."""
    names = {each["index"]: name for name, each in by_name.items()}
    return tuple(
        Argument(
            name=names.get(each["index"], each["name"]),
            type=TensorType(
                tuple(None if size < 0 else int(size) for size in each["shape_signature"]),
                dtype_of(np.dtype(each["dtype"])),
            ),
            quantized=bool(each["quantization"][0]),
        )
        for each in tensors
    )


FRONTEND = TfLite()
